"""Writes spoken digits by espeak-ng, as WAV files and a CSV: python -m benchmarks.spoken_digits FOLDER COUNT [SEED]"""

import csv
import random
import subprocess
import sys
from pathlib import Path

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
VOICES = ("en-us", "en-gb", "en-us+m3", "en-us+f2")


def write(folder: Path, count: int, seed: int = 0) -> None:
    """One to four digits a file, each file at its own speed and pitch."""
    draw = random.Random(seed)
    folder.mkdir(parents=True)
    with open(folder / "metadata.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file_name", "text"])
        for number in range(count):
            name, text = f"{number:05d}.wav", " ".join(draw.choices(DIGITS, k=draw.randint(1, 4)))
            voice = ["-v", draw.choice(VOICES), "-s", str(draw.randint(150, 190)), "-p", str(draw.randint(35, 65))]
            subprocess.run(["espeak-ng", *voice, "-w", folder / name, text], check=True)
            table.writerow([name, text])


if __name__ == "__main__":
    write(Path(sys.argv[1]), *map(int, sys.argv[2:]))
