// The lanes, and the overview above them. Only the blocks in view are elements, so any plan scrolls quickly.

const NARROWEST = 13;
const DIGIT = 7;
const ROOM_FOR_OP = 64;

const leastWidth = (block) => (block.isGap ? NARROWEST : NARROWEST + DIGIT * (`${block.partition}`.length - 1) + 1);

class Picture {
  #scroller = byId("scroller");
  #track = byId("track");
  #map = byId("map");
  #drawn = new Map();
  #edges = [];
  #room = 0;
  #measure = "work";
  #selected = blocks[0];
  #hits = null;
  #mostBytes = largest(blocks.map((block) => Math.max(block.bytes_in, block.bytes_out)));
  #onPick;

  constructor(onPick) {
    this.#onPick = onPick;
    byId("tallest").textContent = byteSize(this.#mostBytes);
    byId("plan").style.setProperty("--lanes", lanes.length);
    this.#scroller.addEventListener("scroll", () => this.#draw());
    this.#map.addEventListener("pointerdown", (event) => {
      this.#map.setPointerCapture(event.pointerId);
      onPick(blocks[this.#indexAt(this.#pan(event))]);
    });
    this.#map.addEventListener("pointermove", (event) => {
      if (this.#map.hasPointerCapture(event.pointerId)) this.#pan(event);
    });
    addEventListener("resize", () => {
      if (this.#scroller.clientWidth !== this.#room) this.#arrange();
    });
    this.#arrange();
  }

  sizeBy(measure) {
    this.#measure = measure;
    this.#arrange();
  }

  select(block) {
    this.#selected = block;
    const [left, right] = this.#edges.slice(block.index, block.index + 2);
    const { scrollLeft, clientWidth } = this.#scroller;
    if (left < scrollLeft || right > scrollLeft + clientWidth) this.#centre((left + right) / 2);
    this.#place(byId("cursor"), left, right);
    this.#draw();
    this.#scroller.setAttribute("aria-activedescendant", `block-${block.index}`);
  }

  /** Fade all but a set of blocks, or none if it is null. */
  highlight(hits) {
    this.#hits = hits;
    this.#drawOverview();
    this.#draw();
  }

  get #width() {
    return this.#edges.at(-1);
  }

  // Every block is wide enough to pick and to show its number, and wider in proportion to its measure. A plan that doesn't fit
  // scrolls, and is then stretched only until its largest block takes a third of the view.
  #arrange() {
    const room = (this.#room = this.#scroller.clientWidth);
    const sizes = blocks.map((block) => (this.#measure === "work" ? block.work : block.members.length) + 1e-9);
    const total = sum(sizes);
    const floor = sum(blocks.map(leastWidth));
    const toFit = 2 * floor <= room ? room - floor : 0;
    const spare = toFit || Math.max(room - floor, Math.min(2 * floor, (0.3 * room * total) / largest(sizes)));
    this.#edges = [0];
    sizes.forEach((size, at) => this.#edges.push(this.#width + leastWidth(blocks[at]) + (spare * size) / total));
    this.#track.style.width = `${Math.floor(this.#width)}px`;
    byId("overview").hidden = this.#width <= room + 1;
    this.#drawn.clear();
    this.#track.replaceChildren();
    this.#drawOverview();
    this.select(this.#selected);
  }

  #indexAt(x) {
    let [low, high] = [0, blocks.length - 1];
    while (low < high) {
      const middle = Math.ceil((low + high) / 2);
      if (this.#edges[middle] <= x) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  #draw() {
    const left = this.#scroller.scrollLeft;
    const right = left + this.#scroller.clientWidth;
    const wanted = new Set([...blocks.slice(this.#indexAt(left), this.#indexAt(right) + 1), this.#selected]);
    for (const [block, column] of this.#drawn) {
      if (wanted.has(block)) continue;
      column.remove();
      this.#drawn.delete(block);
    }
    for (const block of wanted) {
      if (!this.#drawn.has(block)) this.#drawn.set(block, this.#track.appendChild(this.#column(block)));
      const column = this.#drawn.get(block);
      column.setAttribute("aria-selected", block === this.#selected);
      column.classList.toggle("faded", this.#isFaded(block));
    }
    this.#place(byId("frame"), left, right);
  }

  #isFaded(block) {
    return this.#hits !== null && !this.#hits.has(block);
  }

  #column(block) {
    const left = Math.round(this.#edges[block.index]);
    const width = Math.floor(this.#edges[block.index + 1]) - left;
    const face = element("div", "block");
    if (!block.isGap) face.append(element("b", "", `${block.partition}`));
    if (width >= ROOM_FOR_OP) face.append(element("span", "", tally(block.members, opOf, (n) => nodes.work[n])[0][0]));
    const column = element("div", `column ${block.colour}`, face);
    for (const [direction, count] of [["in", block.bytes_in], ["out", block.bytes_out]]) {
      if (!count) continue;
      const bar = column.appendChild(element("div", `bytes ${direction}`));
      bar.title = `${byteSize(count)} ${direction === "in" ? "enter" : "leave"} it in one run`;
      bar.style.setProperty("--share", count / this.#mostBytes);
      if (width >= ROOM_FOR_OP + 10) bar.append(element("span", "", `${byteSize(count)} ${direction}`));
    }
    column.id = `block-${block.index}`;
    column.title = `${titleOf(block)}\n${factsOf(block)}`;
    column.setAttribute("role", "option");
    column.setAttribute("aria-label", column.title);
    column.setAttribute("aria-posinset", block.index + 1);
    column.setAttribute("aria-setsize", blocks.length);
    column.style.setProperty("--lane", block.lane);
    Object.assign(column.style, { left: `${left}px`, width: `${width}px` });
    column.addEventListener("click", () => this.#onPick(block));
    return column;
  }

  // One path a colour, in whole pixels, so that its size is bounded by the screen's and not by the plan's.
  #drawOverview() {
    const svg = this.#map.firstElementChild;
    const pixels = Math.ceil(this.#scroller.clientWidth * devicePixelRatio);
    const outlines = new Map();
    for (const block of blocks) {
      const [left, right] = [0, 1].map((end) => Math.round((this.#edges[block.index + end] * pixels) / this.#width));
      // A match must show even where a pixel holds many blocks.
      const width = Math.max(this.#hits?.has(block) ? 3 : 1, right - left);
      const look = `${block.colour} ${this.#isFaded(block) ? "faded" : ""}`;
      if (!outlines.has(look)) outlines.set(look, new Set());
      outlines.get(look).add(`M${Math.min(left, pixels - width)} ${block.lane}h${width}v.9h${-width}z`);
    }
    svg.setAttribute("viewBox", `0 0 ${pixels} ${lanes.length}`);
    svg.replaceChildren();
    for (const [look, outline] of outlines) {
      const path = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
      path.setAttribute("class", look);
      path.setAttribute("d", [...outline].join(""));
    }
  }

  #place(marker, left, right) {
    marker.style.left = `${(100 * left) / this.#width}%`;
    marker.style.width = `${(100 * (right - left)) / this.#width}%`;
  }

  #centre(x) {
    this.#scroller.scrollLeft = x - this.#scroller.clientWidth / 2;
  }

  #pan(event) {
    const { left, width } = this.#map.getBoundingClientRect();
    const x = ((event.clientX - left) / width) * this.#width;
    this.#centre(x);
    return x;
  }

  step(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const at = this.#selected.index;
    const screenful = (sign) => this.#indexAt(this.#edges[at] + sign * this.#scroller.clientWidth);
    const target = {
      ArrowLeft: at - 1,
      ArrowRight: at + 1,
      PageUp: screenful(-1),
      PageDown: screenful(1),
      Home: 0,
      End: blocks.length - 1,
    }[event.key];
    if (target === undefined) return;
    event.preventDefault();
    if (blocks[target]) this.#onPick(blocks[target]);
  }
}
