"""A Flask application, which the tests serve with gunicorn."""

from flask import Flask

app = Flask(__name__)
page = app.jinja_env.from_string("{% for name, price in items %}<li>{{ name | title }}: {{ price }}{% endfor %}")


@app.get("/items/<int:count>")
def items(count: int) -> str:
    return page.render(items=sorted((f"item {n}", n * 7 % 100) for n in range(count)))
