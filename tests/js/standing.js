// "Why a node is there" in docs/formats/bundle.md.
const { refOf } = require("./names");

const reliedOn = ({ core, judged, under }) =>
  [...(judged.decision?.cites ?? []).map(({ id }) => refOf(core.partition, id)), ...(under ? [under] : [])];

class Standing {
  constructor(nodes, complete, named) {
    Object.assign(this, { nodes, complete, named, background: new Set(), copies: new Set() });
    const shown = (refs) => refs.map((ref) => nodes.get(ref)).filter(Boolean);
    const setBack = (found) => found.filter(({ ref }) => !complete.has(ref)).forEach(({ ref }) => this.background.add(ref));
    for (const node of nodes.values()) {
      const { lineage, partition } = node.core;
      setBack([...shown(reliedOn(node)), ...shown(node.parents).filter(({ core }) => core.lineage !== lineage)]);
      for (const { anchored, core, ref } of shown([...node.parents, node.under])) {
        if (core.partition !== partition && !anchored) this.copies.add(ref);
      }
    }
    for (const kind of ["approval", "refusal"]) {
      setBack(shown([...this.background]).flatMap(({ parents }) => shown(parents)).filter(({ core }) => core.kind === kind));
    }
  }

  needsItsOwner({ ref, under }) {
    return this.named.has(ref) || (this.complete.has(ref) && Boolean(under));
  }

  noteSelection(findings) {
    const { complete, nodes } = this;
    const comes = ({ core, parents, ref }) => complete.has(ref) || ["recovery", "census", "total"].includes(core.kind) || (core.outcome && complete.has(parents[0]));
    const brought = new Set([...nodes.values()].filter(comes));
    for (const node of brought) {
      const policy = node.judged.decision?.policy.length ? [refOf(node.core.partition, node.judged.decision.policy)] : [];
      [...node.parents, ...reliedOn(node), ...policy].filter((ref) => nodes.has(ref)).forEach((ref) => brought.add(nodes.get(ref)));
    }
    for (const node of nodes.values()) {
      const subject = node.core.kind === "erasure" ? nodes.get(node.parents[0]) : node;
      if (!complete.has(node.ref) && !brought.has(subject)) findings.gap("selection", node.ref);
    }
  }
}

module.exports = { Standing };
