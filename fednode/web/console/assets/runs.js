// Times are typed in the reader's own zone. Those of a search that came by a link keep theirs.

const { since, until, zone } = document.getElementById("search").elements;
if (!since.value && !until.value) {
  zone.value = Intl.DateTimeFormat().resolvedOptions().timeZone;
  document.getElementById("zone").textContent = zone.value.replaceAll("_", " ");
}
