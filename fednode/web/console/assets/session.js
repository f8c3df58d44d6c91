// Makes this sign-in known to the browser's other tabs, and comes back to the page asked for.

import { remember, takeWanted } from "./sign_ins.js";

const folder = new URL(".", location.href).pathname;
const wanted = takeWanted();

if (remember(folder) && wanted && location.pathname === `${folder}inbox`) location.replace(folder + wanted);
