defaults:
  - common
  - _self_

machine: null # a JSON file of transitions and observations; null marks an unknown row
traces: null # a file with one JSON trace a line
seconds: 60 # the limit on the search; a row that is not settled by then stays null

hydra:
  help:
    template: |
      Fills and corrects the rows of a finite machine that traces determine, and leaves the others null.
      interventions repair machine=machine.json traces=traces.jsonl out=repaired

      machine.json  {"transitions": {"s0": {"a": "s1", "b": null}, ...}, "observations": {"s0": {"colour": "red"}, ...}}
      traces.jsonl  {"start": "s0", "actions": ["a", "b"], "observer": "colour", "answer": "red"}

      Keys (key=value):

      $CONFIG
