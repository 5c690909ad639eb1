# A task for lm-evaluation-harness: does the model complete each answer with the right word?
task: facts
dataset_path: csv
dataset_kwargs:
  data_files:
    test: examples/facts.csv
test_split: test
output_type: loglikelihood
doc_to_text: "{{question}}"
gen_prefix: "{{beginning}}"
doc_to_target: " {{answer}}"
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
