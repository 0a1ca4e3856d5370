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
    "The first thing a new beekeeper learns is",
    "SELECT name, COUNT(*) FROM orders WHERE",
    "Rain fell on the tin roof all night, and by morning the river had",
    "Translate to German: the train leaves at noon.",
    "A prime number is",
    "Ingredients:\n- 2 eggs\n- 100 g flour\n-",
    "Why do cats purr?",
    "The court held that the contract was void because",
    "fn main() {\n    let mut total = 0;\n",
    "El tiempo en Madrid hoy es",
    "Breaking news:",
    "In the third quarter, revenue rose 12% to $4.1 billion, while",
    "Roses are red,\nviolets are",
    "The mitochondria",
    "To reset the router, hold the button on the back for",
    "| City | Population |\n|---|---|\n| Oslo |",
    "Once the glacier had retreated, the valley",
    "今天天气很好，我们",  # noqa: RUF001
    "User: Can you recommend a book?\nAssistant:",
    "17 + 25 =",
    "My grandmother always said that a garden",
    '{"name": "widget", "price":',
    "The Treaty of Westphalia ended",
    "Thanks",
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


SETS = {"tuning": Sample("tuning", TUNING), "report": Sample("report", REPORT)}
