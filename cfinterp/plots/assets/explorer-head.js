// One open head: the prompt's tokens coloured by its attention, and its whole pattern.
"use strict";

class HeadCard {
  /** `slot` is 0 for the first open head and 1 for the one beside it. */
  constructor(explorer, slot) {
    Object.assign(this, { explorer, slot });
    this.root = explorer.root.querySelector("template").content.firstElementChild.cloneNode(true);
    this.root.classList.add(slot ? "second" : "first");
    explorer.root.querySelector(".cards").append(this.root);
    const find = (name) => this.root.querySelector(name);
    this.parts = {
      choice: find(".head-choice"),
      direction: find(".direction"),
      scores: find(".head-scores"),
      tokens: find(".tokens"),
      readout: find(".readout"),
      map: find(".map"),
      cursor: find(".cursor"),
    };
    const { choice, direction, tokens } = this.parts;
    fillMenu(choice, explorer.names);
    choice.onchange = () => explorer.open(Number(choice.value), slot === 1);
    direction.onchange = () => explorer.update({ direction: direction.value });
    this.root.onmouseleave = () => explorer.update({ pointed: null });
    moveByArrows(tokens, (button) => button.click());
  }

  get head() {
    return this.explorer.state.heads[this.slot];
  }

  drawScores() {
    const { explorer, parts, head } = this;
    const shown = [...new Set([...explorer.content.scores.slice(0, 6), explorer.score])];
    parts.choice.value = head;
    parts.scores.replaceChildren(
      ...shown.map(({ name, values }) => make("span", {}, `${name} `, make("b", {}, figure(values[head])))),
    );
  }

  /** The buttons are kept from one prompt to the next, so that the keyboard's focus is too. */
  drawTokens() {
    const { explorer } = this;
    const { tokens, values, marks } = explorer.prompt;
    const group = this.parts.tokens;
    group.classList.toggle("text", explorer.content.text);
    while (group.children.length > tokens.length) group.lastChild.remove();
    tokens.forEach((token, place) => {
      const button = group.children[place] ?? group.appendChild(make("button"));
      const names = Object.keys(marks).filter((name) => marks[name] === place);
      button.className = names.length ? "token marked" : "token";
      button.title = [`position ${place}`, ...names].join(", ");
      button.replaceChildren(token, ...(values ? [make("small", {}, values[place])] : []));
      button.onmouseenter = () => explorer.update({ pointed: place });
      button.onmouseleave = () => explorer.update({ pointed: null });
      button.onclick = () => explorer.update({ kept: place, pointed: null });
      button.onkeydown = ({ key }) => key === "Escape" && explorer.update({ kept: null });
    });
  }

  /** Colours the tokens by the attention from the chosen token, or to it. */
  colour() {
    const { prompt, state, token } = this.explorer;
    const { tokens, direction, readout } = this.parts;
    const pattern = patternOf(prompt, this.head);
    const from = state.direction === "from";
    const weights = from ? [...pattern[token]] : pattern.map((row) => row[token]);
    direction.value = state.direction;
    weights.forEach((weight, place) => {
      const button = tokens.children[place];
      const grey = state.sink && (from ? place : token) === 0;
      button.style.background = `rgb(${shade(weight, grey)})`;
      button.style.color = weight > 0.58 && !grey ? "white" : "black";
      button.dataset.weight = weight;
      button.tabIndex = place === token ? 0 : -1;
      button.classList.toggle("chosen", place === token);
    });
    const name = (place) => shortened(prompt.tokens[place], 16) || "␣";
    const largest = [...weights.keys()]
      .filter((place) => weights[place] >= 0.005)
      .sort((a, b) => weights[b] - weights[a])
      .slice(0, 3)
      .flatMap((place, rank) => [
        `${rank ? "," : ""} ${Math.round(100 * weights[place])}% ${from ? "on" : "from"} `,
        make("b", {}, name(place)),
        ` (${place})`,
      ]);
    const verb = from ? "puts" : "gets";
    const rest = largest.length ? largest : [` under 1% ${from ? "on" : "from"} every token`];
    readout.replaceChildren(make("b", {}, name(token)), ` (position ${token}) ${verb}`, ...rest, ".");
    this.placeCursor();
  }

  /** Outlines the chosen token's row or column. An element moves faster than a plotly shape. */
  placeCursor() {
    const { token, state } = this.explorer;
    const { map, cursor } = this.parts;
    const { width, height, margin, xaxis, yaxis } = map.layout;
    const box = { left: margin.l, top: margin.t };
    box.width = width - margin.l - margin.r;
    box.height = height - margin.t - margin.b;
    const [axis, start, extent] =
      state.direction === "from" ? [yaxis, "top", "height"] : [xaxis, "left", "width"];
    const [low, high] = [Math.min(...axis.range), Math.max(...axis.range)];
    box[extent] /= high - low;
    box[start] += (token - 0.5 - low) * box[extent];
    cursor.hidden = token < low || token > high;
    for (const [name, pixels] of Object.entries(box)) cursor.style[name] = `${pixels}px`;
  }

  drawMap() {
    const { explorer } = this;
    const { prompt, state } = explorer;
    const { map } = this.parts;
    const size = prompt.tokens.length;
    const pattern = patternOf(prompt, this.head);
    const names = prompt.tokens.map((token, place) => plain(`${token.trim()} (${place})`));
    const trace = (first, end, grey) => ({
      type: "heatmap",
      x0: first,
      dx: 1,
      z: pattern.map((row) => [...row.subarray(first, end)]),
      text: names.map((query) => names.slice(first, end).map((key) => `${query} attends to ${key}`)),
      hovertemplate: "%{text}: %{z:.3f}<extra></extra>",
      zmin: 0,
      zmax: 1,
      colorscale: colourScale(grey),
      showscale: !grey,
      colorbar: { thickness: 8, outlinewidth: 0, ypad: 0, xpad: 4, len: 0.5, y: 1, yanchor: "top" },
    });
    const apart = state.sink && size > 1;
    const traces = apart ? [trace(1, size, false), trace(0, 1, true)] : [trace(0, size, false)];

    const short = prompt.tokens.map((token) => shortened(token, 10));
    const gutter = 30 + 6 * Math.max(...short.map((token) => token.length));
    const side = Math.max(120, Math.min(540, map.parentElement.clientWidth - gutter - 44));
    /** As many labels as fit when `span` tokens are in view. */
    this.ticks = (span) => {
      const step = Math.ceil((7.5 * span) / side);
      const tickvals = [...short.keys()].filter((place) => place % step === 0);
      const tickfont = { size: (side * step) / span < 11 ? 8 : 10 };
      return { tickvals, ticktext: tickvals.map((place) => plain(short[place])), tickfont };
    };
    const { x, y } = state.zoom ?? { x: [-0.5, size - 0.5], y: [size - 0.5, -0.5] };
    const axis = (text, range) => ({
      title: { text, standoff: 4 },
      range: [...range],
      ...this.ticks(Math.abs(range[1] - range[0])),
      ticks: "",
      ticklabeloverflow: "allow", // measuring every label would take most of a redraw's time
      showgrid: false,
      zeroline: false,
      linecolor: "#dde2e7",
      mirror: true,
    });
    const marks = Object.entries(prompt.marks);
    const layout = {
      width: gutter + side + 44,
      height: gutter + side + 26,
      margin: { l: gutter, r: 44, t: 26, b: gutter, autoexpand: false },
      font: PLOT_FONT,
      xaxis: { ...axis("key (attended to)", x), tickangle: -90 },
      yaxis: axis("query (attending)", y),
      shapes: marks.map(([, place]) => ({
        x0: place - 0.5,
        x1: place + 0.5,
        y0: -0.5,
        y1: size - 0.5,
        line: { color: MARK_COLOUR, width: 1 },
      })),
      annotations: marks.map(([name, place], order) => ({
        text: plain(name),
        x: place,
        y: 1,
        yref: "paper",
        yanchor: "bottom",
        yshift: 11 * (order % 2) - 2,
        showarrow: false,
        font: { color: "#00704f", size: 10 },
      })),
    };
    const fresh = !map.data;
    const name = () => explorer.names[this.head];
    const zoomOut = () => explorer.update({ zoom: null });
    // Plotly would go back to the ranges of the first prompt that this map showed.
    const reset = { name: "reset", title: "Reset axes", icon: Plotly.Icons.home, click: zoomOut };
    const title = () => plain(`Head ${name()}, ${explorer.choice.name}`);
    const tools = toolbar(() => explorer.fileName(`head-${name()}`), title, reset);
    this.options ??= { ...tools, responsive: false, doubleClick: false };
    Plotly.react(map, traces, layout, this.options);
    if (fresh) {
      const tokenAt = ({ points: [{ x, y }] }) => (explorer.state.direction === "from" ? y : x);
      map.on("plotly_hover", (event) => explorer.update({ pointed: tokenAt(event) }));
      map.on("plotly_unhover", () => explorer.update({ pointed: null }));
      let [before, clicks] = [null, 0]; // the kept token before a run of clicks, and their number
      const count = ({ detail }) => {
        clicks = detail;
        if (clicks < 2) before = explorer.state.kept;
      };
      map.addEventListener("mousedown", count, { capture: true });
      map.on("plotly_click", (event) => {
        const token = tokenAt(event);
        if (clicks < 2) explorer.update({ kept: explorer.state.kept === token ? null : token });
      });
      map.on("plotly_doubleclick", () => explorer.update({ zoom: null, kept: before }));
      map.on("plotly_relayout", (change) => {
        if (!Object.keys(change).some((key) => key.includes("axis.range"))) return;
        explorer.update({ zoom: { x: [...map.layout.xaxis.range], y: [...map.layout.yaxis.range] } });
      });
    }
  }
}
