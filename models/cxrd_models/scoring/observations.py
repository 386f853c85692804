"""The 14 observations of CheXpert, which MID-M's descriptions also use.

The order of OBSERVATIONS is the row order of `templates` in a bundle's prompt_vectors.npz.
"""

NO_FINDING = "No Finding"
PNEUMONIA = "Pneumonia"
OBSERVATIONS = (
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Enlarged Cardiomediastinum",
    "Fracture",
    "Lung Lesion",
    "Lung Opacity",
    NO_FINDING,
    "Pleural Effusion",
    "Pleural Other",
    PNEUMONIA,
    "Pneumothorax",
    "Support Devices",
)
# The secondary findings. "No Finding" is never reported: a model of only some findings cannot rule out the rest.
SECONDARY_FINDINGS = tuple(name for name in OBSERVATIONS if name not in (NO_FINDING, PNEUMONIA))
