<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="logitdiff" tests="3" skipped="0" failures="2" errors="0">
    <testsuite name="HuggingFaceTB/SmolLM2-135M in bf16 on sim (a simulator, not a device), quick" tests="3" skipped="0" errors="0" failures="2">
        <properties>
            <property name="logitdiff" value="0.2.0"/>
            <property name="model revision" value="93efa2f097d58c2a74874c7e644dbc9b0cee75a2"/>
            <property name="batching" value="continuous"/>
            <property name="device" value="simulated on the CPU"/>
        </properties>
        <testcase name="batch 1" classname="HuggingFaceTB/SmolLM2-135M in bf16 on sim (a simulator, not a device), quick"/>
        <testcase name="batch 4" classname="HuggingFaceTB/SmolLM2-135M in bf16 on sim (a simulator, not a device), quick">
            <failure message="Slots 1-31 go wrong from the first decode step at batch 4 and 32; batch 1 is clean" type="row-stride">Slots 1-31 go wrong from the first decode step at batch 4 and 32; batch 1 is clean
Cause: row-stride
The logits are off by 73x the rounding noise.
Rows outside this finding are at 0.9x the rounding noise.
The reference with Q and K set to zero in decode repeats the error in 3 rows tried, to within rounding noise.
Try: Look for a kernel that is chosen at batch sizes above 1, such as fused RoPE or attention, and turn it off.
  slot 1, prompt recipe, fed a fixed text: from step 1
  slot 2, prompt story, fed a fixed text: from step 1
  slot 3, prompt science, fed a fixed text: from step 1
  slot 1, prompt history, fed a fixed text: from step 1
  slot 2, prompt memory, fed a fixed text: from step 1
  slot 3, prompt capital, fed a fixed text: from step 1
  slot 1, prompt story, generating freely: from step 1
  slot 2, prompt science, generating freely: from step 1
  slot 3, prompt letter, generating freely: from step 1
  slot 1, prompt memory, generating freely: from step 1
  slot 2, prompt capital, generating freely: from step 1
  slot 3, prompt code, generating freely: from step 1

Repeat: logitdiff run --backend sim --inject row-stride</failure>
        </testcase>
        <testcase name="batch 32" classname="HuggingFaceTB/SmolLM2-135M in bf16 on sim (a simulator, not a device), quick">
            <failure message="Slots 1-31 go wrong from the first decode step at batch 4 and 32; batch 1 is clean" type="row-stride">Slots 1-31 go wrong from the first decode step at batch 4 and 32; batch 1 is clean
Cause: row-stride
The logits are off by 73x the rounding noise.
Rows outside this finding are at 0.9x the rounding noise.
The reference with Q and K set to zero in decode repeats the error in 3 rows tried, to within rounding noise.
Try: Look for a kernel that is chosen at batch sizes above 1, such as fused RoPE or attention, and turn it off.
  slot 1, prompt capital, fed a fixed text: from step 1
  slot 2, prompt code, fed a fixed text: from step 1
  slot 3, prompt recipe, fed a fixed text: from step 1
  slot 4, prompt story, fed a fixed text: from step 1
  slot 5, prompt science, fed a fixed text: from step 1
  slot 6, prompt letter, fed a fixed text: from step 1
  slot 7, prompt history, fed a fixed text: from step 1
  slot 8, prompt capital, fed a fixed text: from step 1
  slot 9, prompt code, fed a fixed text: from step 1
  slot 10, prompt recipe, fed a fixed text: from step 1
  slot 11, prompt story, fed a fixed text: from step 1
  slot 12, prompt science, fed a fixed text: from step 1
  slot 13, prompt letter, fed a fixed text: from step 1
  slot 14, prompt history, fed a fixed text: from step 1
  slot 15, prompt memory, fed a fixed text: from step 1
  slot 16, prompt code, fed a fixed text: from step 1
  slot 17, prompt recipe, fed a fixed text: from step 1
  slot 18, prompt story, fed a fixed text: from step 1
  slot 19, prompt science, fed a fixed text: from step 1
  slot 20, prompt letter, fed a fixed text: from step 1
  slot 21, prompt history, fed a fixed text: from step 1
  slot 22, prompt memory, fed a fixed text: from step 1
  slot 23, prompt capital, fed a fixed text: from step 1
  slot 24, prompt recipe, fed a fixed text: from step 1
  slot 25, prompt story, fed a fixed text: from step 1
  slot 26, prompt science, fed a fixed text: from step 1
  slot 27, prompt letter, fed a fixed text: from step 1
  slot 28, prompt history, fed a fixed text: from step 1
  slot 29, prompt memory, fed a fixed text: from step 1
  slot 30, prompt capital, fed a fixed text: from step 1
  slot 31, prompt code, fed a fixed text: from step 1
  slot 1, prompt code, generating freely: from step 1
  slot 2, prompt recipe, generating freely: from step 1
  slot 3, prompt story, generating freely: from step 1
  slot 4, prompt science, generating freely: from step 1
  slot 5, prompt letter, generating freely: from step 1
  slot 6, prompt history, generating freely: from step 1
  slot 7, prompt memory, generating freely: from step 1
  slot 8, prompt code, generating freely: from step 1
  slot 9, prompt recipe, generating freely: from step 1
  and 22 more

Repeat: logitdiff run --backend sim --inject row-stride</failure>
        </testcase>
        <system-out>Wrong in 74 of 96 rows
Not checked: Sampling: every row here is greedy; `nightly` or --temperature samples</system-out>
    </testsuite>
</testsuites>
