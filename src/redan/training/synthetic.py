"""A synthetic table of Android apps, for the demo. The feature names are real; no row is a real app."""

import numpy as np
import polars as pl

RULES = """\
# Rules for the synthetic apps of `redan demo`. A row's cost is the sum of its edits' prices.
default = "none"

# The manifest can grow, but what the malware needs must stay in it.
[[features]]
match = ["permission::*", "intent::*"]
allow = "increase"

# A call can be added as dead code, or hidden behind reflection.
[[features]]
match = ["call::*"]
allow = "both"
"""

# Features that tend to come together, named by what an app does with them: permissions, intents, calls.
_TRAITS = {
    "network": (
        "INTERNET ACCESS_NETWORK_STATE ACCESS_WIFI_STATE",
        "CONNECTIVITY_CHANGE",
        "HttpURLConnection.connect WebView.loadUrl URLDecoder.decode",
    ),
    "interface": (
        "VIBRATE WAKE_LOCK POST_NOTIFICATIONS",
        "VIEW SEND",
        "Context.bindService Binder.transact NotificationManager.notify Fragment.onAttach",
    ),
    "media": (
        "CAMERA RECORD_AUDIO MODIFY_AUDIO_SETTINGS READ_EXTERNAL_STORAGE",
        "MEDIA_BUTTON",
        "Camera.open MediaRecorder.start MediaPlayer.prepare",
    ),
    "location": (
        "ACCESS_FINE_LOCATION ACCESS_COARSE_LOCATION",
        "PROVIDERS_CHANGED",
        "LocationManager.getLastKnownLocation TelephonyManager.getCellLocation",
    ),
    "accounts": (
        "GET_ACCOUNTS USE_CREDENTIALS READ_SYNC_SETTINGS BILLING",
        "LOGIN_ACCOUNTS_CHANGED",
        "AccountManager.getAuthToken ContentResolver.requestSync KeyStore.load",
    ),
    "contacts": (
        "READ_CONTACTS READ_CALL_LOG CALL_PHONE",
        "PHONE_STATE NEW_OUTGOING_CALL",
        "ContentResolver.query",
    ),
    "sms": (
        "SEND_SMS RECEIVE_SMS READ_SMS WRITE_SMS",
        "SMS_RECEIVED",
        "SmsManager.sendTextMessage SmsMessage.createFromPdu BroadcastReceiver.abortBroadcast",
    ),
    "identity": (
        "READ_PHONE_STATE",
        "SIM_STATE_CHANGED",
        "TelephonyManager.getDeviceId TelephonyManager.getSubscriberId TelephonyManager.getLine1Number",
    ),
    "persistence": (
        "RECEIVE_BOOT_COMPLETED FOREGROUND_SERVICE DISABLE_KEYGUARD",
        "BOOT_COMPLETED USER_PRESENT",
        "AlarmManager.setRepeating PackageManager.setComponentEnabledSetting",
    ),
    "loader": (
        "REQUEST_INSTALL_PACKAGES WRITE_EXTERNAL_STORAGE",
        "PACKAGE_ADDED",
        "DexClassLoader.loadClass Runtime.exec System.loadLibrary Method.invoke Cipher.doFinal",
    ),
    "overlay": (
        "SYSTEM_ALERT_WINDOW BIND_ACCESSIBILITY_SERVICE BIND_DEVICE_ADMIN GET_TASKS",
        "DEVICE_ADMIN_ENABLED",
        "WindowManager.addView DevicePolicyManager.lockNow PackageManager.getInstalledPackages",
    ),
    "ads": (
        "AD_ID INSTALL_SHORTCUT",
        "INSTALL_REFERRER",
        "AdView.loadAd WebView.addJavascriptInterface AdvertisingIdClient.getId",
    ),
}
# Each kind of app: its share of its class, and its usual traits. Benign kinds have suspicious ones too.
_BENIGN = {
    "game": (0.3, "network interface ads"),
    "utility": (0.25, "interface persistence"),
    "social": (0.2, "network interface media location accounts contacts"),
    "shopping": (0.15, "network interface accounts location ads"),
    "messenger": (0.06, "network interface sms contacts accounts"),
    "security": (0.04, "network interface overlay persistence identity accounts"),
}
_MALICIOUS = {
    "premium-sms": (0.3, "network sms identity"),
    "banker": (0.2, "network sms overlay persistence"),
    "spyware": (0.18, "network media location contacts identity persistence"),
    "dropper": (0.14, "network loader identity persistence"),
    "adware": (0.12, "network ads loader identity"),
    "locker": (0.06, "overlay persistence loader"),
}


def synthetic_apps(rows: int = 6_000, seed: int = 0) -> pl.DataFrame:
    """Apps with 0/1 features, a `family` and a `label`. A third of the malware rides in a benign app."""
    rng = np.random.default_rng(seed)
    features = [
        (f"{group}::{name}", trait)
        for trait, groups in enumerate(_TRAITS.values())
        for group, names in zip(("permission", "intent", "call"), groups, strict=True)
        for name in names.split()
    ]
    features.sort()
    trait_of = np.array([trait for _, trait in features])

    def draw(kinds: dict[str, tuple[float, str]]) -> tuple[np.ndarray, np.ndarray]:
        """The kind of each of `rows` apps, and its features."""
        kind = rng.choice(len(kinds), rows, p=[share for share, _ in kinds.values()])
        usual = np.array([[trait in own.split() for trait in _TRAITS] for _, own in kinds.values()])
        has = rng.random((rows, len(_TRAITS))) < np.where(usual, 0.9, 0.05)[kind]
        # How likely each kind of app is to show each feature of a trait that it has.
        habits = rng.uniform(0.3, 0.95, (len(kinds), len(features)))
        cells = rng.random((rows, len(features))) < np.where(has[:, trait_of], habits[kind], 0.015)
        return np.array(list(kinds))[kind], cells

    category, host = draw(_BENIGN)
    family, payload = draw(_MALICIOUS)
    malicious = rng.random(rows) < 0.35
    repackaged = rng.random((rows, 1)) < 1 / 3
    cells = np.where(malicious[:, None], payload | (host & repackaged), host)
    frame = pl.DataFrame(cells.astype(np.uint8), [name for name, _ in features], orient="row")
    return frame.with_columns(
        family=pl.Series(np.char.add("synthetic-", np.where(malicious, family, category))),
        label=pl.Series(np.where(malicious, "malicious", "benign")),
    )
