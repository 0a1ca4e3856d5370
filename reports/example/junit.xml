<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="logitdiff" tests="3" skipped="0" failures="2" errors="0">
    <testsuite name="HuggingFaceTB/SmolLM2-135M in bf16 on sim (a simulator, not a device), quick" tests="3" skipped="0" errors="0" failures="2">
        <properties>
            <property name="logitdiff" value="0.1.0"/>
            <property name="model revision" value="93efa2f097d58c2a74874c7e644dbc9b0cee75a2"/>
            <property name="batching" value="continuous"/>
            <property name="device" value="simulated on the CPU"/>
        </properties>
        <testcase name="batch 1" classname="HuggingFaceTB/SmolLM2-135M in bf16 on sim (a simulator, not a device), quick"/>
        <testcase name="batch 4" classname="HuggingFaceTB/SmolLM2-135M in bf16 on sim (a simulator, not a device), quick">
            <failure message="Slots 1-3 at batch 4 and slots 1-31 at batch 32 go wrong from the first decode step; batch 1 is clean" type="row-stride">Slots 1-3 at batch 4 and slots 1-31 at batch 32 go wrong from the first decode step; batch 1 is clean
Cause: row-stride
The error is 76 times what rounding costs, against 0.9 in the other rows.
The reference with rotated queries and keys multiplied by 0.00 in decode repeats the error: in 5 replayed rows it falls from 83 to 2.2 times rounding.
Try: Look for a kernel that is chosen at batch sizes above 1, such as fused RoPE or attention, and turn it off.
  slot 1, prompt recipe, forced: from step 1
  slot 2, prompt story, forced: from step 1
  slot 3, prompt science, forced: from step 1
  slot 1, prompt history, forced: from step 1
  slot 2, prompt memory, forced: from step 1
  slot 3, prompt capital, forced: from step 1
  slot 1, prompt story, free: from step 1
  slot 2, prompt science, free: from step 1
  slot 3, prompt letter, free: from step 1
  slot 1, prompt memory, free: from step 1
  slot 2, prompt capital, free: from step 1
  slot 3, prompt code, free: from step 1

Repeat: logitdiff run --backend sim --inject row-stride</failure>
        </testcase>
        <testcase name="batch 32" classname="HuggingFaceTB/SmolLM2-135M in bf16 on sim (a simulator, not a device), quick">
            <failure message="Slots 1-3 at batch 4 and slots 1-31 at batch 32 go wrong from the first decode step; batch 1 is clean" type="row-stride">Slots 1-3 at batch 4 and slots 1-31 at batch 32 go wrong from the first decode step; batch 1 is clean
Cause: row-stride
The error is 76 times what rounding costs, against 0.9 in the other rows.
The reference with rotated queries and keys multiplied by 0.00 in decode repeats the error: in 5 replayed rows it falls from 83 to 2.2 times rounding.
Try: Look for a kernel that is chosen at batch sizes above 1, such as fused RoPE or attention, and turn it off.
  slot 1, prompt capital, forced: from step 1
  slot 2, prompt code, forced: from step 1
  slot 3, prompt recipe, forced: from step 1
  slot 4, prompt story, forced: from step 1
  slot 5, prompt science, forced: from step 1
  slot 6, prompt letter, forced: from step 1
  slot 7, prompt history, forced: from step 1
  slot 8, prompt capital, forced: from step 1
  slot 9, prompt code, forced: from step 1
  slot 10, prompt recipe, forced: from step 1
  slot 11, prompt story, forced: from step 1
  slot 12, prompt science, forced: from step 1
  slot 13, prompt letter, forced: from step 1
  slot 14, prompt history, forced: from step 1
  slot 15, prompt memory, forced: from step 1
  slot 16, prompt code, forced: from step 1
  slot 17, prompt recipe, forced: from step 1
  slot 18, prompt story, forced: from step 1
  slot 19, prompt science, forced: from step 1
  slot 20, prompt letter, forced: from step 1
  slot 21, prompt history, forced: from step 1
  slot 22, prompt memory, forced: from step 1
  slot 23, prompt capital, forced: from step 1
  slot 24, prompt recipe, forced: from step 1
  slot 25, prompt story, forced: from step 1
  slot 26, prompt science, forced: from step 1
  slot 27, prompt letter, forced: from step 1
  slot 28, prompt history, forced: from step 1
  slot 29, prompt memory, forced: from step 1
  slot 30, prompt capital, forced: from step 1
  slot 31, prompt code, forced: from step 1
  slot 1, prompt code, free: from step 1
  slot 2, prompt recipe, free: from step 1
  slot 3, prompt story, free: from step 1
  slot 4, prompt science, free: from step 1
  slot 5, prompt letter, free: from step 1
  slot 6, prompt history, free: from step 1
  slot 7, prompt memory, free: from step 1
  slot 8, prompt code, free: from step 1
  slot 9, prompt recipe, free: from step 1
  and 22 more

Repeat: logitdiff run --backend sim --inject row-stride</failure>
        </testcase>
        <system-out>Wrong in 74 of 96 rows</system-out>
    </testsuite>
</testsuites>
