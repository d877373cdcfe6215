defaults:
  - common
  - _self_

machine: null # a DOT file, or a JSON file of transitions and observations
traces: null # JSON Lines; for a DOT machine also CSV with one event a row, or Abbadingo
seconds: 60 # the limit on the search; a row that is not settled by then stays null
distrust: null # the most traces that may be set aside as wrong; null is a fifth of them
margin: 2 # how much more the next-best explanation must cost before a row is called corrected or filled
kind: null # mealy, moore or dfa; null reads it from the DOT file's labels

hydra:
  help:
    template: |
      Fills and corrects the rows of a finite machine that traces determine, and leaves the others null.
      interventions repair machine=model.dot traces=log.jsonl out=repaired

      model.dot     a Mealy machine, Moore machine or DFA, as AALpy and LearnLib write it
      log.jsonl     {"inputs": ["SYN", "ACK"], "outputs": ["SYN+ACK", "TIMEOUT"]}

      interventions repair machine=machine.json traces=traces.jsonl out=repaired

      machine.json  {"transitions": {"s0": {"a": "s1", "b": null}, ...}, "observations": {"s0": {"colour": "red"}, ...}}
      traces.jsonl  {"start": "s0", "actions": ["a", "b"], "observer": "colour", "answer": "red"}

      Keys (key=value):

      $CONFIG
