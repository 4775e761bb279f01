// The slider over a causal variable, and the model's answer at each of its settings.
"use strict";

const REFERENCE_LINES = [
  { color: "#1d232a", dash: "dash" },
  { color: "#9aa3ab", dash: "dot" },
  { color: "#b5a58a", dash: "dashdot" },
  { color: "#cc79a7", dash: "dot" },
  { color: "#7a5195", dash: "longdash" },
];

class SliderCard {
  constructor(explorer) {
    this.explorer = explorer;
    this.root = explorer.root.querySelector(".outcome");
    const find = (name) => this.root.querySelector(name);
    this.parts = {
      variable: find(".variable"),
      setting: find(".setting"),
      name: find(".setting-name"),
      channel: find(".channel"),
      answers: find(".answers"),
      plot: find(".outcome-plot"),
      note: find(".outcome-note"),
    };
    this.options = { ...toolbar(() => explorer.fileName("answers")), responsive: false };
    const { variable, setting, channel } = this.parts;
    variable.onchange = () => explorer.update({ variable: Number(variable.value), setting: null });
    setting.oninput = () => explorer.update({ setting: Number(setting.value) });
    channel.onchange = () => explorer.update({ channel: Number(channel.value) });
  }

  /** The lines to draw: the intact model, each open head ablated, and the references. */
  lines() {
    const { slider, state, names } = this.explorer;
    return [
      { name: "model", answers: slider.intact, line: { color: MARK_COLOUR, width: 3 } },
      ...state.heads.map((head, slot) => ({
        name: `${names[head]} ablated`,
        answers: slider.ablated[head],
        line: { color: HEAD_COLOURS[slot], width: 2 },
      })),
      ...Object.entries(slider.references).map(([name, answers], order) => ({
        name,
        answers,
        line: { ...REFERENCE_LINES[order % REFERENCE_LINES.length], width: 1.5 },
      })),
    ].map(({ answers, ...rest }) => ({ ...rest, y: answers.map((each) => each[state.channel]) }));
  }

  draw() {
    const { explorer, parts } = this;
    const { slider, state, setting } = explorer;
    const label = `${slider.name} = ${slider.settings[setting]}`;
    if (this.filledFor !== state.prompt) {
      this.filledFor = state.prompt;
      fillMenu(parts.variable, explorer.choice.sliders.map((each) => each.name));
      fillMenu(parts.channel, slider.outputs);
    }
    parts.variable.value = state.variable;
    parts.channel.value = state.channel;
    parts.channel.parentElement.hidden = slider.outputs.length < 2;
    Object.assign(parts.setting, { max: slider.settings.length - 1, value: setting });
    Object.assign(parts.setting, { ariaLabel: slider.name, ariaValueText: label });
    parts.name.value = label;
    parts.note.textContent = slider.note;
    const lines = this.lines();
    parts.answers.replaceChildren(
      ...lines.map(({ name, y, line }) => {
        const box = make("div", {}, name, make("b", {}, figure(y[setting])));
        box.style.borderLeftColor = line.color;
        box.style.borderLeftStyle = line.dash ? "dashed" : "solid";
        return box;
      }),
    );
    this.drawPlot(lines);
  }

  drawPlot(lines) {
    const { explorer } = this;
    const { slider, state, setting } = explorer;
    const { plot } = this.parts;
    const x = slider.settings.map(Number);
    const traces = lines.map(({ name, y, line }) => ({
      name: plain(name),
      x,
      y,
      line,
      mode: "lines+markers",
      marker: { size: x.map((_, each) => (each === setting ? 11 : 4)), opacity: 1, line: { width: 0 } },
      hovertemplate: "%{y:.3g}",
    }));
    const axis = (text) => ({
      title: { text: plain(text), standoff: 6 },
      zeroline: false,
      gridcolor: "#eef1f4",
      automargin: true,
    });
    const layout = {
      width: plot.clientWidth,
      height: state.heads.length > 1 ? 230 : 380,
      margin: { l: 45, r: 10, t: 24, b: 40 },
      font: PLOT_FONT,
      hovermode: "x unified",
      legend: { orientation: "h", y: -0.18, font: { size: 10 } },
      xaxis: { ...axis(slider.name), ...(x.length <= 17 && { tickvals: x }) },
      yaxis: axis(slider.outputs[state.channel]),
      shapes: [
        {
          type: "line",
          layer: "below",
          x0: x[setting],
          x1: x[setting],
          y0: 0,
          y1: 1,
          yref: "paper",
          line: { color: "#dde2e7", width: 14 },
        },
      ],
    };
    if (state.heads.length > 1) layout.legend = { font: { size: 10 } };
    const fresh = !plot.data;
    Plotly.react(plot, traces, layout, this.options);
    if (fresh) {
      plot.on("plotly_click", ({ points }) => explorer.update({ setting: points[0].pointIndex }));
    }
  }
}
