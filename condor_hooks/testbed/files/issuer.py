"""The testbed's token issuers. All have one key, which the CE finds in its cache and so never fetches.

usage: issuer.py trust CACHE ISSUER... | issuer.py sign CLAIMS
"""

import json
import sqlite3
import sys
import time
from pathlib import Path
from typing import Any

import jwt  # type: ignore[import-not-found,unused-ignore]

KEY = Path("/etc/grid-security/issuer.key").read_text()


def trust(cache: str, *issuers: str) -> None:
    algorithm = jwt.algorithms.ECAlgorithm(jwt.algorithms.ECAlgorithm.SHA256)
    private: Any = algorithm.prepare_key(KEY)
    key = json.loads(algorithm.to_jwk(private.public_key()))
    never = int(time.time()) + 365 * 86400
    keys = {"jwks": {"keys": [{**key, "alg": "ES256", "kid": "testbed"}]}, "expires": never, "next_update": never}
    Path(cache, "scitokens").mkdir(parents=True, exist_ok=True)
    with sqlite3.connect(f"{cache}/scitokens/scitokens_cpp.sqllite") as database:
        database.execute("CREATE TABLE IF NOT EXISTS keycache (issuer text UNIQUE PRIMARY KEY NOT NULL, keys text)")
        database.executemany("REPLACE INTO keycache VALUES (?, ?)", [(url, json.dumps(keys)) for url in issuers])


if sys.argv[1] == "trust":
    trust(*sys.argv[2:])
else:
    print(jwt.encode(json.loads(sys.argv[2]), KEY, "ES256", {"kid": "testbed"}))
