// Keeps this sign-in in the browser's storage, which unlike a cookie is kept apart by port.
// `signed_out.js` finds it there. This is no module, so that it runs before any form can be sent.
{
  const folder = new URL(".", location.href).pathname;
  const isNew = !localStorage.getItem(folder);
  if (isNew) localStorage.setItem(folder, `${Date.now()}-${crypto.randomUUID()}`);

  // Whoever learns the folder's name can lure the cookie to another port, but not this secret.
  const key = `${document.currentScript.dataset.formKey}.${localStorage.getItem(folder)}`;
  addEventListener("formdata", ({ formData }) => formData.has("form_key") && formData.set("form_key", key));

  const wanted = sessionStorage.getItem("wanted");
  sessionStorage.removeItem("wanted");
  if (isNew) {
    // From now on the peer takes no form without it. The first form does the same, should this be lost.
    const body = new URLSearchParams({ form_key: key });
    fetch("who", { method: "POST", body, keepalive: true }).catch(() => {});
    if (wanted && location.pathname === `${folder}inbox`) location.replace(folder + wanted);
  }
}
