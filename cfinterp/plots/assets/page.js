// Draws a page's figures, and fits the frame that holds the page in a notebook.
"use strict";

/** Takes the JSON that page.py put inside `element`. */
function contentOf(element) {
  const script = element.querySelector("script[type='application/json']");
  script.remove();
  return JSON.parse(script.textContent);
}

/** Toolbar options for a plot: downloads named by `name()` and headed by `title(plot)`, and no upload. */
function toolbar(name, title = chosenInMenus, reset = "resetScale2d") {
  const headed = (plot) => {
    const { layout } = plot;
    const text = [layout.title?.text, title(plot)].filter(Boolean).join(": ");
    const margin = { ...layout.margin, t: Math.max(layout.margin?.t ?? 0, 50) };
    return text ? { title: { ...layout.title, text, font: { size: 14 } }, margin } : {};
  };
  const download = (format, icon) => ({
    name: `Download as ${format.toUpperCase()}`,
    icon,
    click: (plot) =>
      Plotly.downloadImage(
        { data: plot.data, layout: { ...plot.layout, ...headed(plot), updatemenus: [], sliders: [] } },
        {
          format,
          filename: name(),
          width: plot.clientWidth,
          height: plot.clientHeight,
          scale: format === "png" ? 2 : 1,
        },
      ),
  });
  return {
    responsive: true,
    displaylogo: false,
    showSendToCloud: false,
    modeBarButtons: [
      [download("svg", Plotly.Icons.disk), download("png", Plotly.Icons.camera)],
      ["zoom2d", "pan2d", reset],
    ],
  };
}

/** What a plot's menus are set to, such as the example on show. */
function chosenInMenus(plot) {
  return (plot.layout.updatemenus ?? []).map((menu) => menu.buttons[menu.active ?? 0].label).join(", ");
}

/** Gives each of a plot's menus a twin that the keyboard can reach. */
function addTwins(plot) {
  (plot.layout.updatemenus ?? []).forEach(({ buttons }, place) => {
    const twin = Object.assign(document.createElement("select"), { className: "twin", ariaLabel: "What to show" });
    twin.autocomplete = "off";
    twin.append(...buttons.map(({ label }) => new Option(label)));
    twin.onfocus = () => (twin.selectedIndex = plot.layout.updatemenus[place].active ?? 0);
    twin.onchange = async () => {
      const { method, args } = buttons[twin.selectedIndex];
      await Plotly[method ?? "restyle"](plot, ...args);
      Plotly.relayout(plot, { [`updatemenus[${place}].active`]: twin.selectedIndex });
    };
    plot.before(twin);
  });
}

document.addEventListener("DOMContentLoaded", () => {
  for (const element of document.querySelectorAll(".figure")) {
    const { data, layout } = contentOf(element);
    const name = element.dataset.name;
    const options = name ? toolbar(() => name) : { responsive: true, staticPlot: true };
    Plotly.newPlot(element, data, layout, options);
    if (name) addTwins(element);
  }
  const frame = window.frameElement;
  if (frame) {
    document.body.classList.add("framed");
    const fit = () => (frame.style.height = `${document.body.offsetHeight + 2}px`);
    new ResizeObserver(fit).observe(document.body);
  }
});
