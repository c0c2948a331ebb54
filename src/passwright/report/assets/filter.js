// The search of a diagnosis: it leaves the rows of each table that hold every word.

const searchBox = byId("search");
const rows = [...document.querySelectorAll(".listing tbody tr")];

function filter() {
  const words = searchBox.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of rows) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
  document.body.classList.toggle("filtered", words.length > 0);
  const count = rows.filter((row) => !row.hidden).length;
  const said = count ? counted(count, "row") : "No row matches. A node that is not ranked errs less than those that are.";
  byId("found").textContent = words.length ? said : "";
}

searchBox.addEventListener("input", filter);
focusOnSlash(searchBox);
