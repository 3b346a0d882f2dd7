//! The one order of additions.
//!
//! The sum of the leaves `a..b` is the sum of `a..m` plus the sum of `m..b`, where
//! `m = a + (b - a) / 2`. So the tree depends on the number of leaves alone. A node is named by
//! its range of leaves.
//!
//! A tree is evaluated from left to right with a stack: push a node's value, and then *merge* the
//! top two entries once for each ancestor that this node completes.

use std::ops::Range;

pub(crate) fn halves(node: &Range<usize>) -> [Range<usize>; 2] {
    let middle = node.start + node.len() / 2;
    [node.start..middle, middle..node.end]
}

/// The largest nodes that lie wholly inside `share`, from left to right.
pub(crate) fn subtrees(leaves: usize, share: &Range<usize>) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    let mut open = Vec::from([Range { start: 0, end: leaves }]);
    while let Some(node) = open.pop() {
        if node.start.max(share.start) >= node.end.min(share.end) {
            continue;
        }
        if share.start <= node.start && node.end <= share.end {
            found.push(node);
        } else {
            open.extend(halves(&node).into_iter().rev());
        }
    }
    found
}

/// How many ancestors `node` completes, of those that start at leaf `first` or later.
pub(crate) fn merges(leaves: usize, node: &Range<usize>, first: usize) -> usize {
    let mut ancestor = 0..leaves;
    let mut count = 0;
    while ancestor.len() > node.len() {
        count += usize::from(ancestor.end == node.end && ancestor.start >= first);
        let [left, right] = halves(&ancestor);
        ancestor = if node.start < right.start { left } else { right };
    }
    count
}

/// The merges after each leaf, where every leaf is pushed on its own.
pub fn leaf_merges(leaves: usize) -> impl Iterator<Item = usize> {
    (0..leaves).map(move |leaf| merges(leaves, &(leaf..leaf + 1), 0))
}
