"""The trade site's routes on loopback. The ids and the listings are made up."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STATS = {
    "explicit.cold": "#% to [Resistances|Cold Resistance]",
    "implicit.cold": "#% to Cold Resistance",
    "pseudo.cold": "+#% total to Cold Resistance",
    "explicit.max_cold": "#% to Maximum Cold Resistance",
    "explicit.life": "# to maximum Life",
    "explicit.life_percent": "#% increased maximum Life",
    "explicit.regen": "# Life Regeneration per second",
    "explicit.spirit_a": "# to Spirit",
    "explicit.spirit_b": "# to Spirit",
    "explicit.adds": "Adds # to # Cold Damage",
}
CURRENCIES = {
    "exalted": "Exalted Orb",
    "greater-exalted-orb": "Greater Exalted Orb",
    "divine": "Divine Orb",
    "alch": "Orb of Alchemy",
}
CATEGORIES = {None: "Any", "accessory.ring": "Ring", "armour.chest": "Body Armour"}
ITEMS = [{"type": "Sapphire Ring"}, {"type": "Iron Ring"}, {"name": "Icicle", "type": "Iron Ring"}]


def entries(texts):
    return [{"id": id, "text": text} for id, text in texts.items()]


LISTS = {
    "stats": [{"entries": entries(STATS)}],
    "static": [{"entries": entries(CURRENCIES)}],
    "items": [{"entries": ITEMS}],
    "filters": [{"filters": [{"id": "category", "option": {"options": entries(CATEGORIES)}}]}],
}
RING = {
    "name": "Made-up Loop",
    "typeLine": "Sapphire Ring",
    "implicitMods": ["+22% to [Resistances|Cold Resistance]"],
    "explicitMods": [{"description": "+40 to maximum [Life]"}],
}


def offer(pay, get):
    terms = {"exchange": {"currency": "exalted", "amount": pay}, "item": {"amount": get}}
    return {"listing": {"offers": [terms]}}


class TradeServer(ThreadingHTTPServer):
    """`script[route]` lists answers, as (status, headers, body), that precede the usual ones."""

    def __init__(self, **script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests = script, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def sent(self, route):
        return [request for request in self.requests if request["route"] == route]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        route, rest = self.path.removeprefix("/api/trade2/").split("/", 1)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        facts = {"method": self.command, "agent": self.headers["User-Agent"], "body": body}
        self.server.requests.append({"route": route, "rest": rest, "at": time.monotonic()} | facts)
        status, headers, value = (self.server.script.get(route) or [(200, {}, None)]).pop(0)
        value = usual(route, rest) if value is None else value
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


def usual(route, rest):
    if route == "data":
        return {"result": LISTS[rest]}
    if route == "search":
        return {"id": "Q1", "total": 37, "result": [f"id{n}" for n in range(37)]}
    if route == "fetch":
        price = {"amount": 3, "currency": "exalted"}
        return {"result": [None, *[{"item": RING, "listing": {"price": price}}] * rest.count(",")]}
    return {"result": {"a": offer(820, 2), "b": offer(1, 1), "c": offer(400, 1), "d": offer(5, 0)}}
