# Direct feedback alignment: at lr=0.1 the hidden layers use a learning rate of 0.03.
name: dfa
hidden_lr_scale: 0.3
rule:
  _target_: lightning_interventions.rules.DirectFeedbackAlignment
  shared: false
