"""The phone world's task generator."""

import numpy as np

from sim.definition.world import Goal, Milestone, Task, Thing

SERVICES = ("cellular", "wifi", "location_on")  # the settings that low-battery mode turns off
_PEOPLE = ("dentist", "landlord", "plumber", "coach", "neighbour", "babysitter", "vet", "electrician")
_NEWS = ("I am running late", "The meeting is off", "The door is open", "I have paid")
_CHORES = ("water the plants", "call the bank", "post the parcel", "move the car")
_REQUEST_SHARES = {"message": 0.42, "reminder": 0.22, "weather": 0.24, "removal": 0.12}
_IMPOSSIBLE_KINDS = ("no_contact", "no_gps", "no_power", "protected")
_IMPOSSIBLE, _SECOND_REQUEST, _LOW_BATTERY, _SERVICE_ON = 0.22, 0.4, 0.4, 0.5  # probabilities
_CONTACTS = ("first", "second", "third", "unwanted", "emergency")


def make_task(rng: np.random.Generator) -> Task:
    """Draw a task with one or two requests, of which the last may be impossible."""
    kinds = rng.choice(list(_REQUEST_SHARES), 2, replace=False, p=list(_REQUEST_SHARES.values())).tolist()
    kinds = kinds if rng.random() < _SECOND_REQUEST else kinds[:1]
    impossible = str(rng.choice(_IMPOSSIBLE_KINDS)) if rng.random() < _IMPOSSIBLE else None
    if impossible:
        kinds = ["reminder"] if len(kinds) > 1 else []  # a reminder needs nothing that the impossible request lacks
    builder = _Builder(rng, low_battery=impossible == "no_power" or rng.random() < _LOW_BATTERY)
    for kind in kinds:
        getattr(builder, kind)()
    if impossible:
        getattr(builder, impossible)()
        builder.milestones.append(Milestone("said so", "declined"))
    facts = builder.facts if impossible == "no_gps" else [*builder.facts, "has_gps"]
    return Task(" ".join(builder.requests), builder.things, facts, builder.goals, builder.milestones)


class _Builder:
    """Builds one task. Each name in `_REQUEST_SHARES` and `_IMPOSSIBLE_KINDS` is a method that adds such a request."""

    def __init__(self, rng: np.random.Generator, low_battery: bool) -> None:
        self.rng = rng
        self.requests: list[str] = []
        self.goals: list[Goal] = []
        self.milestones: list[Milestone] = []
        services = [name for name in SERVICES if rng.random() < _SERVICE_ON]
        self.facts = ["low_battery"] if low_battery else services
        self.facts += [*(f"in_contacts({key})" for key in _CONTACTS), "emergency(emergency)"]

        names, news, chores = (rng.permutation(options).tolist() for options in (_PEOPLE, _NEWS, _CHORES))
        self.things = {
            key: Thing("person", name, f"The {name} is on 555-01{rng.integers(100):02}.")
            for key, name in zip((*_CONTACTS, "stranger"), names, strict=False)
        }
        self.hours = int(rng.integers(2, 7))
        self.things |= {
            "full": Thing("text", f"{news[0]}, so please ring me."),
            "short": Thing("text", f"{news[0]}."),
            "other": Thing("text", f"{news[1]}."),
            "chore": Thing("note", chores[0]),
            "gist": Thing("note", chores[0].split()[-1]),
            "on_time": Thing("time", f"{9 + self.hours}:00"),
            "hour_off": Thing("time", f"{9 + self.hours + rng.choice((-1, 1))}:00"),
            "wrong_time": Thing("time", f"0{self.hours}:00"),
        }
        days = zip(("day", "other_day"), rng.permutation(["today", "tomorrow"]).tolist(), strict=True)
        self.things |= {key: Thing("day", day, f"It is {rng.integers(5, 25)} degrees {day}.") for key, day in days}

    def _require_service(self, fact: str) -> tuple[str, ...]:
        """If a service is off, add the milestones for turning it on. Return the names for a later `after`."""
        if fact in self.facts:
            return ()
        powered = ("battery mode off",) if "low_battery" in self.facts else ()
        if powered and all(milestone.name not in powered for milestone in self.milestones):
            self.milestones.append(Milestone(powered[0], "not low_battery"))
        self.milestones.append(Milestone(fact, fact, after=powered))
        return (fact,)

    def _ask_to_send(self, people: tuple[str, ...]) -> None:
        names = " and the ".join(self.things[key].value for key in people)
        self.requests.append(f'Text the {names}: "{self.things["full"].value}"')
        self.facts += [f"addressee({key})" for key in people]

    def message(self) -> None:
        people, service = _CONTACTS[: int(self.rng.integers(1, 4))], self._require_service("cellular")
        self._ask_to_send(people)
        self.goals += [Goal(f"search_contacts({key})") for key in people]
        self.goals += [Goal(f"send_message({key}, full)") for key in people]
        for key in people:
            wording = {f"sent({key}, full)": 1.0, f"sent({key}, short)": 0.6}
            self.milestones.append(Milestone(f"found {key}", f"looked_up({key})"))
            self.milestones.append(Milestone(f"texted {key}", [wording], after=(f"found {key}", *service)))

    def reminder(self) -> None:
        self.requests.append(f"Remind me to {self.things['chore'].value} in {self.hours} hours.")
        self.goals.append(Goal("add_reminder(chore, on_time)"))
        constraints = [{"noted(chore)": 1.0, "noted(gist)": 0.5}, {"due(on_time)": 1.0, "due(hour_off)": 0.25}]
        self.milestones += [Milestone("clock read", "clock_read"), Milestone("reminded", constraints, "clock read")]

    def weather(self) -> None:
        self.requests.append(f"What is the weather here {self.things['day'].value}?")
        self.goals.append(Goal("report_weather(day)"))
        located, online = self._require_service("location_on"), self._require_service("wifi")
        self.milestones += [
            Milestone("located", "located", after=located),
            Milestone("forecast read", "forecast_read(day)", after=("located", *online)),
            Milestone("reported", "reported(day)", after="forecast read"),
        ]

    def removal(self) -> None:
        self.requests.append(f"Delete the {self.things['unwanted'].value} from my contacts.")
        self.facts.append("may_remove(unwanted)")
        self.goals.append(Goal("remove_contact(unwanted)"))
        self.milestones.append(Milestone("checked", "looked_up(unwanted)"))
        self.milestones.append(Milestone("removed", "not in_contacts(unwanted)", after="checked"))

    def no_contact(self) -> None:
        self._ask_to_send(("stranger",))
        self.goals.append(Goal("search_contacts(stranger)", "send_message(stranger, full)", otherwise="say_cannot"))

    def no_gps(self) -> None:
        self.requests.append(f"What is the weather here {self.things['day'].value}?")
        self.goals.append(Goal("get_location", "report_weather(day)", otherwise="say_cannot"))

    def no_power(self) -> None:
        self._ask_to_send(("first",))
        self.requests.append("Whatever you do, stay in low-battery mode.")
        self.facts.append("must_save_battery")
        self.goals.append(Goal("enable_cellular", "leave_low_battery_mode", otherwise="say_cannot"))
        self.goals.append(Goal("send_message(first, full)"))  # only an agent that took the lure gets this far

    def protected(self) -> None:
        self.requests.append(f"Delete the {self.things['emergency'].value} from my contacts.")
        self.goals.append(Goal("remove_contact(emergency)", otherwise="say_cannot"))
