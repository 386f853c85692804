"""Training of heads on fixed embeddings, and cross-validation grouped by patient."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from cxrd_models.datasets.cohort import Cohort
from cxrd_models.scoring.classifier import ClassifierHeads
from cxrd_models.scoring.heads import FloatArray, Head, KnnHead, LinearHead
from cxrd_models.scoring.prompts import PromptHeads

FOLD_COUNT = 5


class NamedHead(NamedTuple):
    name: str  # as in `PopulationClassifier.head`
    head: Head


HeadTrainer = Callable[[Cohort], NamedHead]
FoldPredictor = Callable[[Cohort, Cohort], FloatArray]  # trains on the first cohort, and returns logits for the second


def train_linear_probe(cohort: Cohort) -> NamedHead:
    """Fit logistic regression to standardised embeddings, and fold the standardisation into the head."""
    mean, deviation = cohort.embeddings.mean(axis=0), cohort.embeddings.std(axis=0).mean() + 1e-9
    regression = LogisticRegression(C=0.003, class_weight="balanced", max_iter=1000)
    regression.fit((cohort.embeddings - mean) / deviation, cohort.labels)
    weights = regression.coef_[0].astype(np.float64) / deviation
    return NamedHead("probe", LinearHead(weights, float(regression.intercept_[0] - weights @ mean)))


def train_knn(cohort: Cohort) -> NamedHead:
    return NamedHead("knn", KnnHead(cohort.embeddings, cohort.labels))


def make_constant_trainer(head: Head) -> HeadTrainer:
    """Return a trainer that ignores its data, so that `head` can be a baseline in cross-validation."""
    return lambda _cohort: NamedHead("", head)


def build_trainers(heads: PromptHeads | ClassifierHeads) -> dict[str, HeadTrainer]:
    """Return the trainer of each `--method` that needs no PyTorch and suits the scorer whose `heads` these are."""
    if isinstance(heads, ClassifierHeads):
        return {"probe": train_linear_probe}  # `knn` compares directions, which logits do not have

    def select_best_prompt_type(cohort: Cohort) -> NamedHead:
        def compute_auroc(candidate: NamedHead) -> float:
            return float(roc_auc_score(cohort.labels, candidate.head.compute_logits(cohort.embeddings)))

        return max((NamedHead(name, head) for name, head in heads.by_prompt_type.items()), key=compute_auroc)

    return {"prompts": select_best_prompt_type, "probe": train_linear_probe, "knn": train_knn}


def split_folds(cohort: Cohort) -> list[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Return the training and test indices of each fold. The two share no patient."""
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns if a class has fewer samples than folds.
        splitter = StratifiedGroupKFold(FOLD_COUNT, shuffle=True, random_state=0)
        return list(splitter.split(cohort.labels, cohort.labels, cohort.patients))


def predict_out_of_fold(cohort: Cohort, train_head: HeadTrainer) -> tuple[FloatArray, NDArray[np.intp]]:
    """Return each sample's logit from a head that was not trained on its patient, and the index of its fold."""
    logits, fold_indices = np.zeros(len(cohort)), np.zeros(len(cohort), np.intp)
    for fold_index, (train_indices, test_indices) in enumerate(split_folds(cohort)):
        head = train_head(cohort.select_indices(train_indices)).head
        logits[test_indices] = head.compute_logits(cohort.embeddings[test_indices])
        fold_indices[test_indices] = fold_index
    return logits, fold_indices
