// The folders at which this browser is signed in. Storage, unlike a cookie, is kept apart by port.

const PREFIX = "fednode:/console/";
const WANTED = "fednode:wanted";

export const folders = () =>
  Object.keys(localStorage)
    .filter((key) => key.startsWith(PREFIX))
    .sort((a, b) => localStorage.getItem(b) - localStorage.getItem(a))
    .map((key) => key.slice("fednode:".length));

export const forget = (folder) => localStorage.removeItem(`fednode:${folder}`);

// Gives whether it is new.
export function remember(folder) {
  if (folders().includes(folder)) return false;
  localStorage.setItem(`fednode:${folder}`, Date.now());
  return true;
}

// The page that this tab asked for while it was signed out.
export const want = (page) => sessionStorage.setItem(WANTED, page);

export function takeWanted() {
  const page = sessionStorage.getItem(WANTED);
  sessionStorage.removeItem(WANTED);
  return page;
}
