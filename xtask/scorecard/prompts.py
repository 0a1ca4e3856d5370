"""Two sets of prompts and seeds: one to tune the judge on, and one to report on."""

import random
from dataclasses import dataclass

TUNING = (
    "One of my fondest memory is",
    "The capital of Australia is not Sydney but",
    'def is_prime(n):\n    """Return True if n is a prime number."""\n',
    "To make a good tomato soup, start by heating a little olive oil",
    "The lighthouse keeper had not seen a ship for eleven days, so when the bell rang he",
    "Plants need sunlight because",
    "Dear neighbours,\n\nThe water will be turned off on Friday between 9 and 12 while",
    "In 1815 a volcano erupted in Indonesia. The following year",
    "1, 2, 3, 4, 5,",
    "Hello",
    "Il était une fois un petit village où",
    "<html>\n<head>\n<title>",
    "Q: Why is the sky blue?\nA:",
    "The committee met on Tuesday and",
    "import numpy as np\n",
    "She opened the door",
)

REPORT = (
    "Before you sharpen a chisel, check that",
    "UPDATE accounts SET balance = balance -",
    "Snow had closed the pass by noon, so the drivers",
    "Rewrite in plain English: the lessee shall remit payment.",
    "An enzyme is",
    "Packing list:\n- tent\n- two lamps\n-",
    "How do tides work?",
    "The appeal was dismissed on the ground that",
    "for (int i = 0; i < n; i++) {\n    if (",
    "Der Zug nach Hamburg fährt heute",
    "Weather warning:",
    "Exports fell 3.5% in March to 18 million tonnes, as",
    "Twinkle, twinkle, little",
    "The cerebellum",
    "If the printer shows error 41, open the rear tray and",
    "name,age,town\nAmira,34,",
    "When the mine closed, most families",
    "明日の会議は午後",
    "Customer: My parcel never came.\nAgent:",
    "144 / 12 =",
    "Our coach used to tell us that a match",
    "version: 2\nservices:\n  web:",
    "The Hanseatic League traded",
    "Sorry",
)


@dataclass(frozen=True)
class Sample:
    name: str
    texts: tuple[str, ...]

    def rng(self, job: str) -> random.Random:
        """Every draw follows from the set's and the job's names."""
        return random.Random(f"{self.name}/{job}")

    def draw(self, job: str, count: int) -> list[str]:
        return self.rng(job).sample(self.texts, count)


SETS = {"tuning": Sample("tuning", TUNING), "report": Sample("report-2", REPORT)}
