// What the explorer's views share: the weights, the colours and small helpers for the page.
"use strict";

const HEAD_COLOURS = ["#0072b2", "#d55e00"];
const MARK_COLOUR = "#009e73";
const BLUES = [[255, 255, 255], [107, 174, 214], [4, 56, 125]];
const GREYS = [[255, 255, 255], [215, 215, 215], [165, 165, 165]];
const PLOT_FONT = { family: "system-ui, sans-serif", size: 11, color: "#1d232a" };

/** Undoes `_packed` in content.py: attention in ten-thousandths, high bytes and then low bytes. */
async function unpack(text) {
  const packed = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const weights = new Float32Array(bytes.length / 2);
  for (let i = 0; i < weights.length; i++) {
    weights[i] = (256 * bytes[i] + bytes[weights.length + i]) / 1e4;
  }
  return weights;
}

/** One head's pattern on one prompt, as a row of keys for each query. */
function patternOf(prompt, head) {
  const size = prompt.tokens.length;
  return prompt.tokens.map((_, query) => {
    const start = (head * size + query) * size;
    return prompt.weights.subarray(start, start + size);
  });
}

/** A weight's colour, as [red, green, blue]. The ramp is steep near 0, so that weak attention shows. */
function shade(weight, grey = false) {
  const depth = 2 * weight ** 0.65;
  const ramp = grey ? GREYS : BLUES;
  const step = depth > 1 ? 1 : 0;
  const [from, to] = ramp.slice(step);
  return from.map((channel, i) => Math.round(channel + (depth - step) * (to[i] - channel)));
}

/** `shade` as a plotly colour scale. */
function colourScale(grey) {
  const stops = [0, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.75, 1];
  return stops.map((weight) => [weight, `rgb(${shade(weight, grey)})`]);
}

/** A new element. Strings among its children stay text. */
function make(name, properties = {}, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children);
  return element;
}

/** Fills a menu with `names`, whose values are their indices. */
function fillMenu(select, names) {
  select.replaceChildren(...names.map((name, index) => new Option(name, index)));
}

/** Text that plotly shows as it is, not as markup. */
function plain(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** A token without its outer spaces, cut to `length` characters. */
function shortened(token, length) {
  const letters = [...token.trim()];
  return (letters.length > length ? [...letters.slice(0, length - 1), "…"] : letters).join("");
}

/** A number with about three digits; a dash if it is undefined. */
function figure(value) {
  if (value === null) return "–";
  const size = Math.abs(value);
  if (size > 0 && size < 0.001) return value.toExponential(0);
  return value.toFixed(size >= 100 ? 0 : size >= 10 ? 1 : size >= 0.1 || size === 0 ? 2 : 3);
}

/** Makes a group of buttons one tab stop, inside which the arrow keys, Home and End move. */
function moveByArrows(group, moved) {
  group.addEventListener("keydown", (event) => {
    const buttons = [...group.children];
    const from = event.target;
    const offset = (button) => Math.abs(button.offsetLeft - from.offsetLeft);
    const inNextRow = (sign) => {
      const beyond = buttons.filter((button) => sign * (button.offsetTop - from.offsetTop) > 4);
      const top = beyond.at(sign > 0 ? 0 : -1)?.offsetTop;
      return beyond.filter((b) => b.offsetTop === top).sort((a, b) => offset(a) - offset(b))[0];
    };
    const move = {
      ArrowLeft: () => from.previousElementSibling,
      ArrowRight: () => from.nextElementSibling,
      ArrowUp: () => inNextRow(-1),
      ArrowDown: () => inNextRow(1),
      Home: () => buttons[0],
      End: () => buttons.at(-1),
    }[event.key];
    if (!move) return;
    event.preventDefault();
    const target = move();
    if (!target) return;
    target.focus();
    moved(target, event);
  });
}
