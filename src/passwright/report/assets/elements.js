// Building elements and wording figures. Strings become text nodes, never markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function button(className, label, action) {
  const made = element("button", className, label);
  made.addEventListener("click", action);
  return made;
}

/** A long name wraps at its separators, and not in the middle of a word. */
const code = (text) =>
  element("code", "", ...String(text ?? "").split(/(?<=[/._:])/).flatMap((part) => [part, element("wbr")]));
const figure = new Intl.NumberFormat("en-US").format;
const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(100 * share).toFixed(share && share < 0.1 ? 1 : 0)}%`;
}

function byteSize(count) {
  if (count < 1000) return `${count} B`;
  const power = count < 1e6 ? 1 : count < 1e9 ? 2 : 3;
  return `${(count / 1000 ** power).toFixed(1)} ${" kMG"[power]}B`;
}

const PAGE_OF_ROWS = 100;

/** A table that builds its rows a page at a time, starting with the page that holds the item `marked`. */
function pagedTable(headings, items, cellsOf, marked) {
  const body = element("tbody", "");
  const head = element("thead", "", element("tr", "", ...headings.map((title) => element("th", "", title))));
  const box = element("div", "rows", element("table", "", head, body));
  const pager = element("div", "pager");
  const range = element("span", "hint");
  let start = 0;

  function show(from) {
    if (from < 0 || from >= items.length) return;
    start = from;
    const page = items.slice(start, start + PAGE_OF_ROWS);
    const rowOf = (item) =>
      element("tr", item === marked ? "marked" : "", ...cellsOf(item).map((cell) => element("td", "", cell)));
    body.replaceChildren(...page.map(rowOf));
    range.textContent = `${figure(start + 1)} to ${figure(start + page.length)} of ${figure(items.length)}`;
    box.scrollTop = 0;
  }

  box.tabIndex = 0;
  show(Math.floor(Math.max(0, items.indexOf(marked)) / PAGE_OF_ROWS) * PAGE_OF_ROWS);
  pager.append(
    range,
    button("", "Earlier rows", () => show(start - PAGE_OF_ROWS)),
    button("", "Later rows", () => show(start + PAGE_OF_ROWS)),
  );
  return element("div", "paged", box, items.length > PAGE_OF_ROWS && pager);
}

/** Centre the marked row of a paged table, once that is on the page. */
function scrollToMarked(table) {
  const row = table.querySelector(".marked");
  if (row) table.firstChild.scrollTop = row.offsetTop - table.firstChild.clientHeight / 2;
}

function focusOnSlash(box) {
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === box) return;
    event.preventDefault();
    box.focus();
    box.select();
  });
}
