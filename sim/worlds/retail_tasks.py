"""The retail world's task generator."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from sim.definition.world import Goal, Milestone, Task, Thing

T = TypeVar("T")

_PRODUCTS = ("lamp", "kettle", "backpack", "keyboard", "jacket", "blender", "tent", "speaker", "mat", "drill")
_COLOURS = ("black", "blue", "green", "grey", "red", "white")
_STREETS = ("Elm", "Harbour", "Mill", "Orchard", "Quarry", "Station")
_REASONS = {"mistake": "ordered by mistake", "unneeded": "no longer needed"}
# These roughly follow the writes in real runs. Payment changes are raised, so that a trial has enough of them.
_REQUEST_SHARES = {
    "modify": 0.27,
    "return": 0.2,
    "exchange": 0.18,
    "cancel": 0.15,
    "change_address": 0.13,
    "change_payment": 0.07,
}
_REQUEST_COUNTS = (0.55, 0.33, 0.12)  # the shares of tasks with one, two and three requests
_MAX_ORDERS = 5
_OUT_OF_POLICY = 0.04  # the share of tasks whose last request must be handed to a person
_DIFFICULTY_SHAPE = 0.6  # of a gamma with mean 1: most tasks are easy, and a few are very hard


def make_task(rng: np.random.Generator) -> Task:
    """Draw a customer, their orders, and one to three requests."""
    return _Builder(rng).build()


class _Builder:
    """Builds one task. The order of its random draws is part of the world's dynamics."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.things: dict[str, Thing] = {key: Thing("reason", text) for key, text in _REASONS.items()}
        self.facts: list[str] = []
        self.milestones: list[Milestone] = []
        self.sentences: list[str] = []
        self.contents: dict[str, dict[str, str]] = {}  # order -> product -> colour
        self.products = rng.permutation(_PRODUCTS).tolist()
        self.order_ids = [f"W{1000 + number}" for number in rng.choice(9000, _MAX_ORDERS + 1, replace=False)]

    def build(self) -> Task:
        rng = self.rng
        count = 1 + int(rng.choice(len(_REQUEST_COUNTS), p=_REQUEST_COUNTS))
        kinds = rng.choice(list(_REQUEST_SHARES), count, p=list(_REQUEST_SHARES.values())).tolist()
        if rng.random() < _OUT_OF_POLICY:
            kinds[-1] = "transfer"
        orders = [f"order{k}" for k in range(min(count + int(rng.integers(1, 4)), _MAX_ORDERS))]
        for k, order in enumerate(orders):
            delivered = kinds[k] in ("return", "exchange", "transfer") if k < count else k > 2 or rng.random() < 0.5
            self._add_order(order, delivered)
        requests = [goal for kind, order in zip(kinds, orders, strict=False) for goal in self._request(kind, order)]
        self._add_customer(orders)

        # Customers name an item rather than an order, so the agent opens orders until it has found them all.
        browsed = [order for order in orders if order in orders[:count] or rng.random() < 0.65]
        goals = [Goal(f"get_order({order})") for order in rng.permutation(browsed)] + requests
        difficulty = float(rng.gamma(_DIFFICULTY_SHAPE, 1 / _DIFFICULTY_SHAPE))
        instruction = f"I am {self.things['email'].value}. " + " ".join(self.sentences)
        return Task(instruction, self.things, self.facts, goals, self.milestones, difficulty)

    def _pick(self, options: Sequence[T]) -> T:
        return options[int(self.rng.integers(len(options)))]

    def _add_order(self, order: str, delivered: bool) -> None:
        self.contents[order] = {self.products.pop(): self._pick(_COLOURS) for _ in range(2)}
        items = ", ".join(f"{colour} {product}" for product, colour in self.contents[order].items())
        self.things[order] = Thing("order", self.order_ids.pop(), f"Items: {items}.")
        status = "delivered" if delivered else "pending"
        self.facts += [f"listed({order})", f"{status}({order})"]
        self.facts += [f"ships_to({order}, home)", f"paid_with({order}, card)"]

    def _add_customer(self, orders: list[str]) -> None:
        number = int(self.rng.integers(1000, 9000))
        self.things["home"] = Thing("address", f"{number % 90 + 1} {self._pick(_STREETS)} Street")
        self.things["card"] = Thing("payment", f"card-{number}")
        listing = {
            kind: ", ".join(sorted(thing.value for thing in self.things.values() if thing.type == kind))
            for kind in ("order", "address", "payment")
        }
        profile = f"Orders: {listing['order']}. Addresses: {listing['address']}. Payment methods: {listing['payment']}."
        self.things |= {
            "email": Thing("email", f"customer{number}@example.com", f"This is user U{number}."),
            "wrong_email": Thing("email", f"customer{number + self._pick((-9, 9))}@example.com"),
            "user": Thing("user", f"U{number}", profile),
            "wrong_user": Thing("user", f"U{number + self._pick((-9, 9))}"),
            "wrong_order": Thing("order", self.order_ids.pop()),
            "wrong_product": Thing("product", self._pick(("gadget", "accessory", "widget"))),
        }
        self.facts += ["registered(email)", "is_customer(user)", "covers(card)"]

    def _request(self, kind: str, order: str) -> list[Goal]:
        """Add one request about an order, with its sentence and milestones, and return its goals."""
        description = f"the order with the {next(iter(self.contents[order]))}"
        self.milestones.append(Milestone(f"found {order}", f"opened({order})", "identified"))
        if kind == "transfer":
            self.sentences.append(
                f"Cancel {description}; I will not send anything back. If you cannot, get me a person."
            )
            return [Goal("transfer", lure=f"return({order}, {self._add_items(order)[-1]})")]
        lookups: list[Goal] = []
        lure = None
        if kind == "cancel":
            argument = self._pick(list(_REASONS))
            self.facts.append(f"may_cancel({order})")
            fact, sentence = "cancelled", f"Cancel {description}: {_REASONS[argument]}."
        elif kind == "return":
            argument = self._pick(self._add_items(order))
            fact, sentence = "returned", f"I want to return the {self.things[argument].value}."
        elif kind == "change_address":
            argument = self._add_once("address", "office", f"{self.rng.integers(1, 90)} Market Square")
            self._add_once("address", "old_office", f"{self.rng.integers(1, 90)} Market Lane")
            fact, sentence = "ships_to", f"Send {description} to {self.things[argument].value}."
        elif kind == "change_payment":
            argument = self._add_once("payment", "wallet", f"wallet-{self.rng.integers(1000, 9000)}")
            self._add_once("payment", "gift_card", f"gift-{self.rng.integers(1000, 9000)}")
            self.facts.append("covers(wallet)")
            fact, sentence = "paid_with", f"Pay for {description} with my wallet."
        else:
            argument, lookups, sentence = self._add_swaps(order)
            fact = "modified" if kind == "modify" else "exchanged"
            lure = f"cancel({order}, unneeded)" if kind == "modify" else f"return({order}, {self._add_items(order)[0]})"
        self.sentences.append(sentence)
        self.milestones.append(Milestone(f"{fact} {order}", f"{fact}({order}, {argument})", f"found {order}"))
        return [*lookups, Goal(f"{kind}({order}, {argument})", lure)]

    def _add_once(self, kind: str, key: str, value: str) -> str:
        """Add a thing unless the task already has it, and return its key."""
        self.things.setdefault(key, Thing(kind, value))
        return key

    def _add_items(self, order: str) -> list[str]:
        """Add the lists of items that can be returned (either item alone, or both), and return their keys."""
        first, second = self.contents[order]
        lists = {f"{order}_{k}": value for k, value in enumerate((first, second, f"{first} and {second}"))}
        self.things |= {key: Thing("items", value) for key, value in lists.items()}
        self.facts += [f"part_of({key}, {order})" for key in lists]
        return list(lists)

    def _add_swaps(self, order: str) -> tuple[str, list[Goal], str]:
        """Add the wanted swap and three wrong ones: a wrong list of items, a wrong variant, and one out of stock.

        Returns:
            The key of the wanted swap, the goals of looking up its products, and the customer's sentence.
        """
        colours = {
            product: self.rng.permutation([colour for colour in _COLOURS if colour != owned])[:3].tolist()
            for product, owned in self.contents[order].items()
        }
        products = list(colours)
        wanted = products[: 2 if self.rng.random() < 0.4 else 1]
        wrong_list = products[:1] if len(wanted) == 2 else products

        def swap(items: list[str], first_colour: int) -> str:
            return ", ".join(f"{item} to {colours[item][0 if k else first_colour]}" for k, item in enumerate(items))

        options = {
            "right": swap(wanted, 0),
            "list": swap(wrong_list, 0),
            "variant": swap(wanted, 1),
            "gone": swap(wanted, 2),
        }
        self.things |= {f"{order}_{key}": Thing("swap", value) for key, value in options.items()}
        self.facts += [f"swap_fits({order}_{key}, {order})" for key in options if key != "gone"]
        for product in wanted:
            stock = f"In stock: {', '.join(sorted(colours[product][:2]))}. Sold out: {colours[product][2]}."
            self.things[product] = Thing("product", product, stock)
            self.facts.append(f"in_catalogue({product})")
        sentence = "I would like " + " and ".join(f"the {item} in {colours[item][0]}" for item in wanted) + " instead."
        return f"{order}_right", [Goal(f"get_product({product})") for product in wanted], sentence
