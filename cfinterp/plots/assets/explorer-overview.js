// Every head at once: a map of one score, and a thumbnail of each head's pattern.
"use strict";

const THUMBNAIL_PIXELS = 72;

class Overview {
  constructor(explorer) {
    this.explorer = explorer;
    this.map = explorer.root.querySelector(".score-map");
    this.list = explorer.root.querySelector(".thumbnails");
    this.thumbnails = explorer.names.map((name, head) => {
      const caption = make("span", {}, make("b", {}, name), make("output"));
      const button = make("button", { className: "thumbnail", value: head }, make("canvas"), caption);
      button.dataset.head = name;
      button.onclick = (event) => explorer.open(head, event.shiftKey);
      return button;
    });
    moveByArrows(this.list, (button, event) => explorer.open(Number(button.value), event.shiftKey));
  }

  /** The heads in the chosen order, with undefined scores last. */
  ranking() {
    const { score, state, names } = this.explorer;
    const key = (head) => (score.values[head] === null ? 1e300 : state.order * score.values[head]);
    return [...names.keys()].sort((a, b) => (state.order ? key(a) - key(b) : a - b));
  }

  sort() {
    const { score, names } = this.explorer;
    this.thumbnails.forEach((button, head) => {
      button.querySelector("output").value = figure(score.values[head]);
      button.title = button.ariaLabel = `head ${names[head]}, ${this.explorer.describe(score, head)}`;
    });
    this.list.replaceChildren(...this.ranking().map((head) => this.thumbnails[head]));
    this.list.scrollTop = 0;
  }

  /** A pixel takes the largest weight that falls in it, so a thin stripe survives a long prompt. */
  paint() {
    const { prompt, state } = this.explorer;
    const size = prompt.tokens.length;
    const side = Math.min(size, THUMBNAIL_PIXELS);
    const pixelOf = prompt.tokens.map((_, token) => Math.floor((token * side) / size));
    const palettes = [false, state.sink].map((grey) =>
      Array.from({ length: 1001 }, (_, level) => [...shade(level / 1000, grey), 255]),
    );
    this.thumbnails.forEach((button, head) => {
      const pooled = new Float32Array(side * side);
      patternOf(prompt, head).forEach((row, query) => {
        for (let key = 0; key < size; key++) {
          const pixel = pixelOf[query] * side + pixelOf[key];
          if (row[key] > pooled[pixel]) pooled[pixel] = row[key];
        }
      });
      const image = new ImageData(side, side);
      image.data.fill(255);
      for (let pixel = 0; pixel < pooled.length; pixel++) {
        const level = Math.round(1000 * pooled[pixel]);
        if (level) image.data.set(palettes[pixel % side ? 0 : 1][level], 4 * pixel);
      }
      const canvas = button.firstChild;
      if (canvas.width !== side) canvas.width = canvas.height = side;
      canvas.getContext("2d").putImageData(image, 0, 0);
    });
  }

  /** Outlines the open heads among the thumbnails and on the score map. */
  mark() {
    const [first, second] = this.explorer.state.heads;
    this.thumbnails.forEach((button, head) => {
      button.classList.toggle("first", head === first);
      button.classList.toggle("second", head === second);
      button.ariaPressed = head === first || head === second;
      button.tabIndex = head === first ? 0 : -1;
    });
    this.drawMap();
  }

  /** Scrolls the thumbnails, but not the page, until `head` shows. */
  reveal(head) {
    const { offsetTop, offsetHeight } = this.thumbnails[head];
    const lowest = offsetTop + offsetHeight + 3 - this.list.clientHeight;
    this.list.scrollTop = Math.max(lowest, Math.min(this.list.scrollTop, offsetTop - 3));
  }

  drawMap() {
    const { explorer } = this;
    const { score, names, state } = explorer;
    const { layers, heads } = explorer.content;
    const grid = (cell) =>
      Array.from({ length: layers }, (_, layer) =>
        Array.from({ length: heads }, (_, head) => cell(layer * heads + head)),
      );
    const reach = Math.max(...score.values.map(Math.abs)) || 1;
    const signed = Math.min(...score.values) < -0.05 * reach;
    const trace = {
      type: "heatmap",
      z: grid((head) => score.values[head]),
      text: grid((head) => plain(`head ${names[head]}, ${explorer.describe(score, head)}`)),
      hovertemplate: "%{text}<extra></extra>",
      colorscale: signed
        ? [[0, "#b2182b"], [0.5, "#f4f7fa"], [0.75, "#6baed6"], [1, "#04387d"]]
        : [[0, "#f4f7fa"], [0.5, "#6baed6"], [1, "#04387d"]],
      zmin: signed ? -reach : 0,
      zmax: reach,
      colorbar: { thickness: 8, outlinewidth: 0, ypad: 0, xpad: 4, nticks: 4 },
      xgap: 1,
      ygap: 1,
    };
    const cell = Math.min(40, 240 / Math.max(layers, heads));
    const axis = (text) => ({
      title: { text, standoff: 4 },
      dtick: Math.ceil(16 / cell),
      ticks: "",
      fixedrange: true,
      showgrid: false,
      zeroline: false,
    });
    const layout = {
      width: 96 + cell * heads,
      height: 44 + Math.max(60, cell * layers),
      margin: { l: 38, r: 58, t: 6, b: 38 },
      font: PLOT_FONT,
      xaxis: { ...axis("head"), range: [-0.5, heads - 0.5] },
      yaxis: { ...axis("layer"), range: [layers - 0.5, -0.5] },
      shapes: state.heads.map((head, slot) => ({
        x0: (head % heads) - 0.5,
        x1: (head % heads) + 0.5,
        y0: Math.floor(head / heads) - 0.5,
        y1: Math.floor(head / heads) + 0.5,
        line: { color: slot ? HEAD_COLOURS[1] : "#39a9ea", width: 3 },
      })),
    };
    const fresh = !this.map.data;
    if (this.drawn === score) return void Plotly.relayout(this.map, { shapes: layout.shapes });
    this.drawn = score;
    Plotly.react(this.map, [trace], layout, { displayModeBar: false, doubleClick: false });
    if (fresh) {
      this.map.on("plotly_click", ({ points: [{ x, y }], event }) =>
        explorer.open(y * heads + x, event.shiftKey),
      );
    }
  }
}
