// shop.js PORT: serves what shop.py and shop.ru do.
/** @param {number} count */
function page(count) {
  const items = Array.from({ length: count }, (_, n) => ({ name: `item ${n}`, price: (n * 7) % 100 }));
  items.sort((left, right) => left.name.localeCompare(right.name));
  return items.map(({ name, price }) => `<li>${name}: ${price}`).join("");
}

require("node:http")
  .createServer((request, response) => response.end(page(Number(request.url.split("/").at(-1)))))
  .listen(Number(process.argv[2]), "127.0.0.1");
