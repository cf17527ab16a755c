const filter = document.getElementById("filter");
const count = document.createElement("output");
const rows = [...document.querySelectorAll("tr[data-name]")];
count.className = "dim";
filter.after(count);
filter.hidden = false;

function matches(row, word) {
  const marks = (row.dataset.marks ?? "").toLowerCase().split(" ");
  // Nearly every row has an "ok", which would drown the names that hold those letters.
  return row.dataset.name.toLowerCase().includes(word) || (word !== "ok" && word !== "-" && marks.includes(word));
}
filter.addEventListener("input", () => {
  const words = filter.value.toLowerCase().split(" ").filter(Boolean);
  const kept = rows.filter((row) => words.every((word) => matches(row, word)));
  const names = new Set(kept.map((row) => row.dataset.name));
  for (const element of document.querySelectorAll("[data-name]")) {
    element.hidden = !names.has(element.dataset.name);
  }
  count.value = words.length ? `${kept.length} of ${rows.length}` : "";
});

function openSection(hash) {
  const section = document.getElementById(hash.slice(1));
  if (section) section.open = true;
}
addEventListener("hashchange", () => openSection(location.hash));
// A second click on the same link changes no hash.
addEventListener("click", (event) => event.target.hash && openSection(event.target.hash));
openSection(location.hash);
