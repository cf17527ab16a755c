const filter = document.getElementById("filter");
filter.hidden = false;
filter.addEventListener("input", () => {
  const wanted = filter.value.toLowerCase();
  for (const element of document.querySelectorAll("[data-name]")) {
    element.hidden = !element.dataset.name.toLowerCase().includes(wanted);
  }
});
function openTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (target) target.open = true;
}
addEventListener("hashchange", openTarget);
openTarget();
