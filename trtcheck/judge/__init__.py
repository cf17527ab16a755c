"""Arrays in, a verdict out. This is where each rule of docs/tolerances.md and docs/rounding.md is decided.

| Rule                              | Where                                                                     |
|-----------------------------------|---------------------------------------------------------------------------|
| The factors, and the default caps | The constants of `tolerance`                                              |
| The floor                         | `floats.Floor`, and `tolerance.pool` for that of the ordinary cases       |
| The fixed tolerance               | `floats.Floor.own`                                                        |
| Quantized engines                 | `floats.Floor`, and `Output.cap`                                          |
| The cap                           | `floats.compare_floats`, relative to `Output.scale`                       |
| Small values, compared apart      | `ruler`                                                                   |
| NaN, infinity and shapes          | `metrics._screen`                                                         |
| Whole numbers, and ties           | `ties`, and `rows` where a tie can change the order or the number of rows |
| Which of these an output gets     | `metrics._compare_elements`; whole floats have to pass the floor too      |
| Random outputs                    | `draws`                                                                   |
| Which cases count                 | `verdict._why_out_of_range`, and `cases.values.extreme_inputs`            |
| Outputs at padding                | `padding`                                                                 |
| Precision                         | `precision.decide`                                                        |
| The figure `detects`              | `detects`                                                                 |

A verdict starts in `Judge.compare`, and `metrics` chooses the comparison for each output.
"""
