// Draws a page's figures, and fits the frame that holds the page in a notebook.
"use strict";

/** Takes the JSON that page.py put inside `element`. */
function contentOf(element) {
  const script = element.querySelector("script[type='application/json']");
  script.remove();
  return JSON.parse(script.textContent);
}

/** Toolbar options for a plot: downloads named by `name()`, and nothing that uploads. */
function toolbar(name) {
  const download = (format, icon) => ({
    name: `Download as ${format.toUpperCase()}`,
    icon,
    click: (plot) =>
      Plotly.downloadImage(
        { data: plot.data, layout: { ...plot.layout, updatemenus: [], sliders: [] } },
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
      ["zoom2d", "pan2d", "resetScale2d"],
    ],
  };
}

document.addEventListener("DOMContentLoaded", () => {
  for (const element of document.querySelectorAll(".figure")) {
    const { data, layout } = contentOf(element);
    const name = element.dataset.name;
    const options = name ? toolbar(() => name) : { responsive: true, staticPlot: true };
    Plotly.newPlot(element, data, layout, options);
  }
  const frame = window.frameElement;
  if (frame) {
    document.body.classList.add("framed");
    const fit = () => (frame.style.height = `${document.body.offsetHeight + 2}px`);
    new ResizeObserver(fit).observe(document.body);
  }
});
