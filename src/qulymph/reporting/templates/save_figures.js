// Points each "Save" link at its figure when it is used, so that the page embeds every image once.
addEventListener("click", ({ target }) => {
  if (target.matches("a[download]")) target.href = target.closest("figure").querySelector("img").src;
});
