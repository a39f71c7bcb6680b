#!/bin/sh
# HOOK_PREPARE_JOB_BEFORE_TRANSFER. It reads the job ad, and what it prints changes the starter's copy.
own=@node@/hooks/$(id -u)

lay_out() {
    cd "$_CONDOR_SCRATCH_DIR" && find "$own" -mindepth 1 ! -name bell -delete || return
    # Input files could take the place of these, and so raise the job's limits or charge it to another.
    cp .machine.ad .job.ad "$own/" || return
    # The starter sends back every file that is new or whose size or time has changed. The hook keeps
    # both for this one, which therefore stays out of the user's folder.
    printf '%1023s\n' '' >.job.ad.out && touch -d @1 .job.ad.out
}

if ! lay_out; then
    # From 300 up, the job goes back to the queue and is not held.
    printf 'HookStatusCode = 300\nHookStatusMessage = "The bridge cannot write to its disk"\n'
    exit 0
fi

exec awk '
    { value[tolower($1)] = substr($0, length($1) + 4) }

    END {
        # START refuses jobs that would make the starter run their code on the bridge. But the starter
        # takes its ad from the shadow and not from the match, and evaluates it without the slot.
        if (value["jobuniverse"] != "5") {
            print "HookStatusMessage = \"A split slot runs only vanilla and container jobs\""
            exit 1
        }
        print "PreCmd = undefined\nPostCmd = undefined\nToolDaemonCmd = undefined"
        print "TransferPlugins = undefined\nWantDocker = false\nDockerImage = undefined"
        # The programs of condor_ssh_to_job would start with these. The hook has them from .job.ad.
        print "Environment = \"\"\nEnv = \"\""
        # With this one, an input could land in the folder of the hook.
        print "TransferInputRemaps = undefined"

        # Under a remote command the starter neither streams nor transfers a streamed file.
        # So each stream gets the name of one that is not streamed, which the shadow knows too.
        out = value[("originalout" in value) ? "originalout" : "out"]
        err = value[("originalerr" in value) ? "originalerr" : "err"]
        if (out != "" && out != "\"/dev/null\"")
            print "StreamOut = false\nOut = \"_condor_stdout\"\nOriginalOut = " out
        if (err != "" && err != "\"/dev/null\"")
            print "StreamErr = false\nErr = \"_condor_std" (err == out ? "out" : "err") "\"\nOriginalErr = " err

        # "./" would take .job.ad.out along, so the hook links all else into a folder that stands for it.
        outputs = "," substr(value["transferoutput"], 2, length(value["transferoutput"]) - 2) ","
        if (value["transferoutput"] ~ /^"[^"]*"$/ && gsub(/, *\.\/* *,/, ",.condor_hooks/,", outputs))
            print "TransferOutput = \"" substr(outputs, 2, length(outputs) - 2) "\""
    }'
