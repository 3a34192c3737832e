"""What the paper reports, and where this study departs from it."""

TITLE = "On the Effect of Bit-Level Parameter Perturbations in Machine Learning and Deep Learning Models"

# The kind of `redan train`, and what the paper calls it.
MODELS = {
    "hmm": "HMM",
    "svm": "linear SVM",
    "nystrom": "explicit RBF SVM",
    "rbf": "true RBF SVM",
    "mlp": "MLP",
    "lstm": "LSTM",
}
SVMS = ("svm", "nystrom", "rbf")
SPLITS = {"random": "random split", "distinct": "duplicates removed"}

# Accuracy in int8 after so many flips of progressive bit search, as far as the paper's text gives it.
SEARCH = {
    "hmm": {0: 0.9137, 1: 0.8732, 5: 0.7937, 24: 0.5691},
    "svm": {0: 0.9867, 1: 0.9418, 2: 0.7947, 3: 0.6180, 4: 0.5761, 5: 0.5736},
    "lstm": {0: 0.95},
}
OUTCOME = {
    "hmm": "near 57% after 24",
    "svm": "57.6% after 4",
    "nystrom": "in a figure only",
    "rbf": "near its baseline over many flips",
    "mlp": "a gradual decline",
    "lstm": "a gradual decline to about 58%",
}
SWEEP = {"hmm": "over 20", "svm": "over 20", "lstm": "about 22"}
LAYERS = ("a minimal decrease", "a minimal decrease", "near chance within 13 flips")
# The features that its text names for each SVM's heat map.
HIT = {
    "svm": "IBinder; Binder; ServiceConnection",
    "nystrom": "READ_PHONE_STATE; INTERNET; ACCESS_NETWORK_STATE",
    "rbf": "getClass; HttpPost; ACCESS_WIFI_STATE",
}
OVERLAP = (
    "The paper finds one feature in both: android.telephony.SmsManager (malicious), bindService (benign)."
)

DIFFERENCES = (
    "The paper describes no split. Here a fifth of each class is held out, from one seed.",
    "As in the paper, flips are chosen and scored on the same held-out rows, except where a table says not.",
    "The paper gives no rule for ties, nor says how it ranks bits in the MLP and the LSTM. Greedy takes the "
    "first of equal bits, and so stalls where no single flip turns a verdict. Step by step does not.",
    "The paper gives no training settings for the HMMs and networks. Here the HMMs get ten Baum-Welch "
    "iterations, and the LSTM reads the features one a step, ordered by a logistic regression's weights.",
    "The paper calls 57% chance. Here chance is within one point of always answering with the larger class.",
    "The HMMs are quantised by each row's largest probability, floored at 1e-10 and renormalised. "
    "On one scale for all, most emissions would be 0.",
    "The paper gives no number for capacity. Here it is the most low bits of every float32 weight that can "
    "be overwritten at random, as can any fewer, for at most half a point of accuracy in each draw.",
    "The paper does not say how a kernel's weight maps to features. The heat map counts a flip for each "
    "feature that its anchor or support vector has.",
    "Every bit but the sign bits is tried at each step, except in the LSTM's gates, where the gradient "
    "makes a shortlist. The LSTM is judged on a sample of the held-out rows, with no beam.",
)
