// The attention explorer's state, and which views each change to it redraws.
"use strict";

class Explorer {
  /** `content` is what `Explorer._content` in view.py returns, with its weights unpacked. */
  constructor(root, content) {
    Object.assign(this, { root, content });
    const { layers, heads, scores, choices } = content;
    this.names = Array.from({ length: layers * heads }, (_, i) => `${Math.floor(i / heads)}.${i % heads}`);
    this.state = {
      heads: [content.start], // one or two, each numbered layer * heads + head
      prompt: 0,
      score: 0,
      order: -1, // -1 puts the highest score first, 1 the lowest, and 0 keeps the model's order
      sink: content.sink, // whether attention to the first token is drawn in grey
      direction: "from",
      kept: null, // the token last clicked
      zoom: null, // the ranges that every map shows, or null for the whole prompt
      pointed: null, // the token under the pointer
      variable: 0,
      setting: null, // null until the slider is moved from the prompt's own setting
      channel: 0,
      width: root.clientWidth,
    };
    this.overview = new Overview(this);
    this.cards = [new HeadCard(this, 0), new HeadCard(this, 1)];
    this.sliderCard = new SliderCard(this);

    const control = (name, changed) => {
      const input = root.querySelector(`.controls .${name}`);
      input.onchange = () => changed(input.type === "checkbox" ? input.checked : Number(input.value));
      return input;
    };
    const anew = { kept: null, zoom: null, variable: 0, setting: null, channel: 0 };
    const prompts = control("prompt", (prompt) => this.update({ prompt, ...anew }));
    fillMenu(prompts, choices.map((choice) => choice.name));
    prompts.parentElement.hidden = choices.length < 2;
    fillMenu(control("score", (score) => this.update({ score })), scores.map((score) => score.name));
    control("order", (order) => this.update({ order }));
    control("sink", (sink) => this.update({ sink })).checked = content.sink;
    this.compare = control("compare", (on) => {
      const [first] = this.state.heads;
      const next = this.overview.ranking().find((head) => head !== first) ?? first;
      this.update({ heads: on ? [first, next] : [first] });
    });
    this.redraw(Object.keys(this.state));
    new ResizeObserver(() => this.update({ width: root.clientWidth })).observe(root);
  }

  get choice() {
    return this.content.choices[this.state.prompt];
  }

  get slider() {
    return this.choice.sliders[this.state.variable];
  }

  get setting() {
    return this.state.setting ?? this.slider.start;
  }

  /** The prompt on show: the chosen one, with the slider's variable at its setting. */
  get prompt() {
    return this.content.prompts[this.slider?.prompts[this.setting] ?? this.choice.prompt];
  }

  get score() {
    return this.content.scores[this.state.score];
  }

  /** The token whose attention is on show. */
  get token() {
    const token = this.state.pointed ?? this.state.kept ?? this.sharpestQuery();
    return Math.min(token, this.prompt.tokens.length - 1);
  }

  /** Until the user picks a token: the query whose attention to one other token is strongest. */
  sharpestQuery() {
    const prompt = this.content.prompts[this.choice.prompt];
    const pattern = patternOf(prompt, this.state.heads[0]);
    const size = pattern.length;
    const later = [...pattern.keys()].slice(Math.floor(size / 4));
    const peak = (query) =>
      Math.max(...pattern[query].map((w, key) => (key === query || (!key && this.state.sink) ? 0 : w)));
    const queries = prompt.queries.length ? prompt.queries : later;
    return queries.reduce((best, query) => (peak(query) >= peak(best) ? query : best));
  }

  describe({ name, values, low, high }, head) {
    const interval = low[head] === null ? "" : ` [${figure(low[head])}, ${figure(high[head])}]`;
    return `${name} ${figure(values[head])}${interval}`;
  }

  fileName(ending) {
    return `${this.root.dataset.name}-prompt-${this.state.prompt}-${ending}`;
  }

  /** Opens `head` in the first card, or `beside` it in the second. */
  open(head, beside = false) {
    const [first, ...second] = this.state.heads;
    this.update({ heads: beside ? [first, head] : [head, ...second] });
    this.overview.reveal(head);
  }

  update(changes) {
    const changed = Object.keys(changes).filter((name) => changes[name] !== this.state[name]);
    Object.assign(this.state, changes);
    if (changed.length) this.redraw(changed);
  }

  redraw(changed) {
    const any = (...names) => names.some((name) => changed.includes(name));
    const { root, state, overview, slider } = this;
    const two = state.heads.length > 1;
    const repainted = any("prompt", "variable", "setting", "sink");
    this.compare.checked = two;
    this.cards[1].root.hidden = !two;
    this.sliderCard.root.hidden = !slider;
    root.querySelector(".cards").classList.toggle("two", two);
    root.querySelector(".cards").classList.toggle("alone", !two && !slider);

    if (any("score", "order")) {
      root.querySelector(".meaning").textContent = this.score.meaning;
      overview.sort();
    }
    if (repainted) overview.paint();
    if (any("score", "heads")) overview.mark();
    for (const card of this.cards.slice(0, state.heads.length)) {
      if (any("heads", "score")) card.drawScores();
      if (repainted || any("heads", "width", "zoom")) {
        card.drawTokens();
        card.drawMap();
      }
      card.colour();
    }
    if (slider && (repainted || any("heads", "channel", "width"))) this.sliderCard.draw();
  }
}

document.addEventListener("DOMContentLoaded", async () => {
  for (const [order, root] of document.querySelectorAll(".explorer").entries()) {
    const content = contentOf(root);
    for (const prompt of content.prompts) prompt.weights = await unpack(prompt.weights);
    const explorer = (root.explorer = new Explorer(root, content));
    root.classList.add("ready");
    if (order > 0) continue;
    // A report's own layer × head figures open their heads in its first explorer.
    for (const plot of document.querySelectorAll(".figure")) {
      if (!plot.layout?.meta?.heads) continue;
      plot.on("plotly_click", ({ points: [point], event }) => {
        const name = point.data.type === "heatmap" ? `${point.y}.${point.x}` : point.customdata;
        if (!explorer.names.includes(name)) return;
        explorer.open(explorer.names.indexOf(name), event.shiftKey);
        root.scrollIntoView({ behavior: "smooth" });
      });
    }
  }
});
