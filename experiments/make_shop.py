"""Write the synthetic shop of the manual into data/shop.

python experiments/make_shop.py
"""

import csv
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "data/shop"
# Each category has two kinds of product, which are often bought together.
KINDS = {
    "hot drinks": ("coffee", "filters"),
    "pasta": ("spaghetti", "pesto"),
    "breakfast": ("muesli", "yoghurt"),
    "baking": ("flour", "yeast"),
    "snacks": ("nachos", "salsa"),
    "pets": ("kibble", "litter"),
}
STYLES = ("organic", "budget", "premium", "family")  # a customer prefers one
MAKERS = ("Alder", "Birch", "Cedar", "Elm")
CUSTOMERS, DAYS, START = 150, 60, datetime(2025, 1, 1)


def products():
    """Those of the last maker have not been sold yet."""
    for maker in MAKERS:
        for category, kinds in KINDS.items():
            for kind in kinds:
                for style in STYLES:
                    yield f"{maker[0].lower()}-{style}-{kind}", category, f"{maker} {style} {kind}"


def basket(random, style, categories):
    for category in random.choice(categories, random.integers(1, 4), replace=False):
        maker, own = random.choice(MAKERS[:-1]), style if random.random() < 0.85 else random.choice(STYLES)
        for kind in KINDS[category][: 1 + (random.random() < 0.6)]:
            yield f"{maker[0].lower()}-{own}-{kind}"


def events(random):
    for customer in range(1, CUSTOMERS + 1):
        categories = random.choice(list(KINDS), 3, replace=False)
        for day in np.flatnonzero(random.random(DAYS) < 0.12).tolist():
            time = START + timedelta(day, minutes=int(random.integers(8 * 60, 18 * 60)))
            for product in basket(random, STYLES[customer % len(STYLES)], categories):
                yield time, f"c{customer}", product, "buy"
                if random.random() < 0.02:
                    yield time + timedelta(hours=3), f"c{customer}", product, "return"


def write(name, header, rows):
    with open(FOLDER / name, "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header.split(), *rows])


def main():
    FOLDER.mkdir(exist_ok=True)
    random, listed = np.random.default_rng(0), list(products())
    log = sorted(events(random))
    days = {"events.csv": range(DAYS - 2), "yesterday.csv": [DAYS - 2], "today.csv": [DAYS - 1]}
    for name, span in days.items():
        write(name, "timestamp customer product event", (row for row in log if (row[0] - START).days in span))
    described = [(product, text) for product, _, text in listed]
    write("products.csv", "product description", described[:-2])
    write("launch.csv", "product description", described[-2:])
    stock = (
        (product, "no" if n % 9 == 4 or product[0] == "e" and n % 4 else "yes", category, 0.5 if n % 48 == 8 else "")
        for n, (product, category, _) in enumerate(listed)
    )
    write("catalogue.csv", "product available category boost", stock)
    write("customers.csv", "customer club", ((f"c{n}", STYLES[n % len(STYLES)]) for n in range(1, CUSTOMERS + 1)))


if __name__ == "__main__":
    main()
