// Ties the picture, the details and the search together.

const picture = new Picture(pick);
const searchBox = byId("search");
let found = [];
let current;
/** What the user last picked. A search only borrows the selection, and gives it back when it finds nothing. */
let picked;
/** How far the page was scrolled before the search moved it. */
let scrolled;

function show(block, node) {
  // A link in the details is about to be replaced, and the keyboard must not be left nowhere.
  if (byId("details").contains(document.activeElement)) byId("scroller").focus({ preventScroll: true });
  picture.select(block);
  showDetails(block, node, pick);
}

function pick(block, node) {
  picked = [block, node];
  show(block, node);
  revealDetails();
}

function revealDetails() {
  for (const part of [".why", ".heading"]) byId("details").querySelector(part).scrollIntoView({ block: "nearest" });
}

function visit(node) {
  current = node;
  showMatches(found, node, (chosen) => {
    visit(chosen);
    pick(blockOf[chosen], chosen);
    searchBox.focus({ preventScroll: true }); // the link is gone, and Enter should go on from here
  });
  if (node === undefined) show(...picked);
  else show(blockOf[node], node);
}

function searchFor(text) {
  if (searchBox.value !== text) searchBox.value = text;
  const query = text.trim();
  if (query) scrolled ??= scrollY;
  found = query ? findNodes(query) : [];
  byId("results").hidden = !query;
  byId("found").textContent = describeMatches(found);
  byId("narrowing").replaceChildren(narrowingLink(query, found, searchFor));
  picture.highlight(found.length ? new Set(found.map((node) => blockOf[node])) : null);
  visit(found[0]);
  if (query) byId("plan").scrollIntoView();
  else if (scrolled !== undefined) scrollTo(0, scrolled);
  if (!query) scrolled = undefined;
}

searchBox.addEventListener("input", () => searchFor(searchBox.value));
searchBox.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !found.length) return;
  visit(found.at((found.indexOf(current) + (event.shiftKey ? -1 : 1)) % found.length));
  revealDetails();
});
focusOnSlash(searchBox);

addEventListener("keydown", (event) => {
  if (event.key === "Escape" && searchBox.value) searchFor("");
  const isSideways = event.key === "ArrowLeft" || event.key === "ArrowRight";
  if (event.target === byId("scroller") || (isSideways && !event.target.matches("input, .rows"))) picture.step(event);
});

for (const link of document.querySelectorAll("[data-op]")) {
  link.addEventListener("click", () => {
    searchFor(queryFor(link.dataset));
    searchBox.focus({ preventScroll: true });
  });
}

for (const choice of document.getElementsByName("measure")) {
  choice.addEventListener("change", () => picture.sizeBy(choice.value));
}

// The first thing to ask of a plan is what stops its heaviest partition from going on.
const cutShort = blocks.filter((block) => block.path.length);
picked = [(cutShort.length ? cutShort : blocks).reduce((a, b) => (b.work > a.work ? b : a))];
show(...picked);
