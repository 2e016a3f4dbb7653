// The colour modes of the plot.

const GREY = [205, 205, 210];
const CONFIDENCE_BINS = [
  { name: "Below 50%", colour: [215, 48, 39], upperBound: 0.5 },
  { name: "50 to 70%", colour: [253, 174, 97], upperBound: 0.7 },
  { name: "70 to 90%", colour: [116, 173, 209], upperBound: 0.9 },
  { name: "Above 90%", colour: [49, 54, 149], upperBound: Infinity },
];

/** Returns an RGB colour whose hue advances by the golden angle with each slide. */
function getSlideColour(slideIndex) {
  return [0, 2.1, 4.2].map((phase) => Math.round(130 + 100 * Math.cos(slideIndex * 2.4 + phase)));
}

/** Returns the legend entries of `mode`, and a function from a cell index to its entry's index. */
export function getColourScheme(mode, layout, state) {
  const { cellTypes, labelIndices, predictedIndices, confidences } = state;
  switch (mode) {
    case "slide":
      return {
        entries: layout.slides.map(({ name }, index) => ({ name, colour: getSlideColour(index) })),
        getEntryIndex: (index) => layout.slideIndices[index],
      };
    case "confidence":
      return {
        entries: [...CONFIDENCE_BINS, { name: "None (by shape, or the only class)", colour: GREY }],
        getEntryIndex: (index) =>
          confidences[index] < 0
            ? CONFIDENCE_BINS.length
            : CONFIDENCE_BINS.findIndex((bin) => confidences[index] < bin.upperBound),
      };
    case "labels":
      return {
        entries: [...cellTypes, { name: "Not labelled", colour: GREY }],
        getEntryIndex: (index) => (labelIndices[index] < 0 ? cellTypes.length : labelIndices[index]),
      };
    default:
      return {
        entries: cellTypes,
        getEntryIndex: (index) => (labelIndices[index] < 0 ? predictedIndices[index] : labelIndices[index]),
      };
  }
}
