"""Chats of a few turns on every path, until it is stopped, to fill a dashboard.

python -m twinpool.bench.traffic URL
"""

import os
import random
import sys
import time
from itertools import count
from threading import Thread

from .client import connect, served_model, timed_chat
from .errors import ServerError
from .prompts import prompt

PATHS = "split", "draft", "attention", "local", "auto"
USERS = 2
FOLLOW_UPS = "Say that again, more simply.", "Now give an example."

_RETRY_SECONDS = 5


def _user(url: str, number: int) -> None:
    rng = random.Random(number)
    with connect(url, os.environ.get("TWINPOOL_API_KEY")) as client:
        for chat in count(number * len(PATHS) // USERS):
            path, messages = PATHS[chat % len(PATHS)], []
            questions = prompt(rng.choice([40, 300, 900]), number, chat), rng.choice(FOLLOW_UPS)
            try:
                body = {"model": served_model(client), "temperature": 0.3, "max_tokens": 48}
                for question in questions:
                    messages.append({"role": "user", "content": question})
                    answer = timed_chat(client, body | {"messages": messages}, path)
                    messages.append({"role": "assistant", "content": answer.text})
            except ServerError as error:
                print(f"{path}: {error}", file=sys.stderr, flush=True)
                time.sleep(_RETRY_SECONDS)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for number in range(1, USERS):
        Thread(target=_user, args=[sys.argv[1], number], daemon=True).start()
    _user(sys.argv[1], 0)
