"""A trial on an agent whose tools are plain functions: python plain_functions.py"""

import random

import shop

import stepin

with stepin.Trial("trial.db", shop.reviewer, shadow=True) as trial:  # stepin
    refund = trial.tool(shop.refund)  # stepin
    for ticket in range(200):
        shop.REFUNDED.clear()
        with trial.episode() as episode:  # stepin
            refund(order=ticket, amount=random.choice([20, 60, 500]))
            episode.finish(outcome=shop.succeeded())  # stepin
print("Now run: stepin report trial.db")
