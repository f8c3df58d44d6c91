"""Commands that let agents, approvers and operators in, and shut them out."""

from __future__ import annotations

from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, Out, TokenFile, group, reach
from fednode.cli.output import answer, warn

app = group("Tokens for agents, approvers and operators.")

By = Annotated[
    str | None, typer.Option(metavar="A", help="Who you are. Default: your token's actor.")
]


@app.command(
    epilog="Example: fednode token create --scope agent --actor treasury --out agent.token"
)
def create(
    scope: Annotated[str, typer.Option(metavar="agent|approver|operator", help="What it may do.")],
    actor: Annotated[str, typer.Option(metavar="A", help="The name that its holder acts under.")],
    out: Out,
    lineage: Annotated[
        str | None, typer.Option(metavar="L", help="Confine it to this prefix.")
    ] = None,
    expires: Annotated[
        str | None,
        typer.Option(
            metavar="T", help="A time, or a span such as 90d. Default: never, or with your token."
        ),
    ] = None,
    by: By = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write one file with the peer's address, its certificate and a secret."""
    from fednode.graph.names import typed_lineage
    from fednode.sdk.client.nearest_lineage import probably_meant

    lineage = lineage and typed_lineage(lineage)
    with reach(directory, token) as peer:
        token_id = peer.create_token(scope, actor, lineage=lineage, expires=expires, out=out, by=by)
        # Only a warning: a token is often made before its first run.
        if meant := probably_meant(peer, lineage):
            warn(f"No run is under {lineage} yet. Did you mean {meant}?")
    made = {"file": str(out), "id": token_id, "scope": scope, "actor": actor, "lineage": lineage}
    answer(as_json, made, f"Wrote {out}, for {actor} as {scope}. Keep it secret. Id: {token_id}")


@app.command("list", epilog="Example: fednode token list -C bank")
def list_tokens(
    directory: Directory = HERE, token: TokenFile = None, as_json: Json = False
) -> None:
    """List the tokens, oldest first, and whether each is live, expired or revoked."""
    with reach(directory, token) as peer:
        for row in peer.tokens():
            answer(
                as_json,
                row,
                f"{row['id']}  {row['state']:<7}  {row['created']}  {row['scope']:<8}  "
                f"{row['lineage']}  {row['actor']}"
                + (f"  until {row['expires']}" if row["expires"] else ""),
            )


@app.command(epilog="Example: fednode token revoke 5f1c09ab33d2e671 -C bank")
def revoke(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="From `fednode token list`.")],
    by: By = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """End a token now."""
    with reach(directory, token) as peer:
        row = peer.revoke_token(token_id, by=by)
    answer(as_json, row, f"Revoked {row['id']}, of {row['actor']} as {row['scope']}.")
