"""A Sutler plugin in Python: every volume is named and labelled after its namespace's owner."""

import json

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports.configure import Invalid
from wit_world.exports.provision import Verdict, Verdict_Allow, Verdict_Deny
from wit_world.imports import host
from wit_world.imports.provisioning import Plan, Request


class Configure(exports.Configure):
    def configure(self) -> None:
        settings = json.loads(host.settings())
        if unknown := settings.keys() - {"label"}:
            raise Err(Invalid(min(unknown), "unknown setting; the only one is `label`"))
        if not isinstance(settings.get("label"), str):
            raise Err(Invalid("label", "must name the namespace label that holds the owner"))


class Provision(exports.Provision):
    def provision(self, request: Request, plan: Plan) -> Verdict:
        label = json.loads(host.settings())["label"]
        claim = request.claim()
        owner = dict(request.namespace().labels).get(label)
        if not owner:
            return Verdict_Deny(f"set the {label} label on the namespace {claim.namespace}")

        stem = "".join(c if c.isalnum() else "-" for c in f"{owner}-{claim.name}".lower())
        plan.set_name(stem)
        plan.set_labels([*plan.labels(), ("owner", owner)])
        print(f"{claim.name} belongs to {owner}", flush=True)
        return Verdict_Allow()
