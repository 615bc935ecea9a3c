"""Write the tables of a clinic and a laboratory, which know different things about patients."""

import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
patients = load_breast_cancer(as_frame=True).frame.sample(frac=1, random_state=0)
patients.columns = [name.replace(" ", "_") for name in patients.columns]
patients["patient"] = [f"P{number:04}" for number in patients.index]
patients["malignant"] = 1 - patients["target"]
clinic, laboratory = list(patients.columns[:5]), list(patients.columns[23:28])
past, new = patients[:450], patients[450:]

# Each has some patients that the other lacks, and its own order.
past[20:][["patient", "malignant", *clinic]].to_csv(folder / "clinic.csv", index=False)
past[:-20][["patient", *laboratory]].sort_index().to_csv(folder / "laboratory.csv", index=False)
new[["patient", "malignant", *clinic]].to_csv(folder / "clinic_new.csv", index=False)
new[["patient", *laboratory]].sort_index().to_csv(folder / "laboratory_new.csv", index=False)
