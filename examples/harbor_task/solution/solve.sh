#!/bin/bash
python3 >/app/total.txt <<'END'
import csv

with open("/app/sales.csv", newline="") as file:
    print(sum(int(row["amount"]) for row in csv.DictReader(file)))
END
