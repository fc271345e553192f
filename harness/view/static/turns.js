// Brings the chosen turn into view in both panes, each of which scrolls by itself.

for (const mark of document.querySelectorAll(".pane .chosen")) {
  const pane = mark.closest(".pane");
  pane.scrollTop += mark.getBoundingClientRect().top - pane.getBoundingClientRect().top - pane.clientHeight / 4;
  pane.closest(".halves").scrollIntoView();
}
