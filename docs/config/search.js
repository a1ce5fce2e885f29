// Makes the theme's search work from disk, and puts the API entry of a name first.
// search.py ships this file with `workerSource`, the text of the theme's search worker.

window.Worker = class extends Worker {
  constructor(url, options) {
    const isSearch = /\/workers\/search\./.test(url);
    // A page on disk may not start a worker from a file, but it may from a blob.
    super(isSearch ? URL.createObjectURL(new Blob([workerSource])) : url, options);
    // This listener is the first, so the theme gets the results in their new order.
    if (isSearch) this.addEventListener("message", ({ data }) => putEntryFirst(data.data?.items));
  }
};

// The theme matches prefixes and favours rare words, so `Run` would find `RunInfo` first.
// `pages` has a list of matching sections for each page. Letter case counts here, which
// leaves a search for a plain word such as "memory" to the theme.
function putEntryFirst(pages = []) {
  const name = document.querySelector("[data-md-component=search-query]").value.trim();
  const isEntry = ({ location }) => {
    const path = location.match(/^api\/.*#(.*)/)?.[1];
    return path === name || (/[A-Z_.]/.test(name) && path?.endsWith(`.${name}`));
  };
  const page = pages.find((sections) => sections.some(isEntry));
  if (!page) return;
  const entry = page.find(isEntry);
  entry.score = pages[0][0].score + 1; // The Enter key opens the result with the best score.
  page.unshift(...page.splice(page.indexOf(entry), 1));
  pages.unshift(...pages.splice(pages.indexOf(page), 1));
}
