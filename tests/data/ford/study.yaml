scenario: ford.yaml
design: design.csv
adapt: [enemy_weight, flag_weight, tau]
budget: 6000
coupling: in-process
