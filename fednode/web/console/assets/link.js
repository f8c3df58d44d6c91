// The form has the code. The address bar and the history need not keep it.
history.replaceState(null, "", location.pathname);
