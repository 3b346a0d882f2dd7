version: 1

small:
  rate: 0.1
  cuts: [a, b]

large:
  base: small
  rate: 1e-2
