// Ties the picture, the details and the search together.

const picture = new Picture(pick);
const searchBox = byId("search");
let found = [];
let visited = -1;

function pick(block, node) {
  // A link in the details is about to be replaced, and the keyboard must not be left nowhere.
  if (byId("details").contains(document.activeElement)) byId("scroller").focus({ preventScroll: true });
  picture.select(block);
  showDetails(block, node, pick);
}

function search() {
  const query = searchBox.value.trim();
  found = query ? findNodes(query) : [];
  visited = -1;
  byId("results").hidden = !query;
  picture.highlight(query ? showMatches(found, pick) : null);
  if (found.length) pick(blockOf[found[0]], found[0]);
}

function visitNextMatch() {
  if (!found.length) return;
  visited = (visited + 1) % found.length;
  pick(blockOf[found[visited]], found[visited]);
}

searchBox.addEventListener("input", search);
searchBox.addEventListener("keydown", (event) => {
  if (event.key === "Enter") visitNextMatch();
  if (event.key === "Escape") {
    searchBox.value = "";
    search();
  }
});

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === searchBox) return;
  event.preventDefault();
  searchBox.focus();
  searchBox.select();
});

for (const link of document.querySelectorAll("[data-op]")) {
  link.addEventListener("click", () => {
    searchBox.value = EXACT_OP + link.dataset.op;
    search();
    visitNextMatch();
    searchBox.focus({ preventScroll: true });
    byId("plan").scrollIntoView();
  });
}

for (const choice of document.getElementsByName("measure")) {
  choice.addEventListener("change", () => picture.sizeBy(choice.value));
}

// The first thing to ask of a plan is what stops its heaviest partition from going on.
const cutShort = blocks.filter((block) => block.path.length);
pick((cutShort.length ? cutShort : blocks).reduce((a, b) => (b.work > a.work ? b : a)));
