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

cannot_write() {
    # From 300 up, the job goes back to the queue and is not held.
    printf 'HookStatusCode = 300\nHookStatusMessage = "The bridge cannot write to its disk"\n'
    exit 0
}

lay_out || cannot_write

# The supervisor of 0.1.0, which copies this script during an upgrade, writes no decline.py. Its START tests the lists.
[ -e @node@/decline.py ] && tests_lists=1 || tests_lists=0

changes=$(awk -v tests_lists=$tests_lists '
    function has(name) { return (name in value) && value[name] != "undefined" }
    function is_on(name) { return has(name) && tolower(value[name]) !~ /^(false|0)$/ }
    function has_read_problem(  line) {
        while ((getline line <".machine.ad") > 0)
            if (tolower(line) ~ /^condorhooksreadproblem = "[^"]/)
                return 1
    }

    { value[tolower($1)] = substr($0, length($1) + 4) }

    END {
        # START refuses jobs that would make the starter run their code on the bridge. But the starter
        # takes its ad from the shadow and not from the match, and evaluates it without the slot.
        if (value["jobuniverse"] != "5") {
            print "HookStatusMessage = \"A split slot runs only vanilla and container jobs\""
            exit 1
        }
        is_fit = value["condorhooksfilesfit"] == "true"
        if (tests_lists && (!is_fit || (!is_on("condorhooksreadsnothing") && has_read_problem())))
            exit 3
        print "PreCmd = undefined\nPostCmd = undefined\nToolDaemonCmd = undefined"
        print "TransferPlugins = undefined\nWantDocker = false\nDockerImage = undefined"
        # The starter would compare these with the exit code of the hook.
        print "JobSuccessExitCode = undefined\nJobSuccessExitSignal = undefined"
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

        # The list of outputs gets all that may have to return: see hook/outputs.py.
        listed = has("transferoutput") ? value["transferoutput"] : ""
        # "./" would take .job.ad.out along.
        outputs = "," substr(listed, 2, length(listed) - 2) ","
        if (listed ~ /^"[^"]*"$/ && gsub(/, *\.\/* *,/, ",.condor_hooks/,", outputs)) {
            listed = "\"" substr(outputs, 2, length(outputs) - 2) "\""
            is_whole = 1
        }
        if (is_on("wantftoncheckpoint")) {
            print "SpoolOnEvict = true"
            # After an eviction that has sent files, the shadow no longer says which inputs came from a checkpoint.
            if (has("spooledoutputfiles") && !has("transferintermediate"))
                printf "TransferIntermediate = strcat(%s, \",_condor_stdout,_condor_stderr\")\n",
                    value["spooledoutputfiles"]
            if (has("transfercheckpoint") && listed == "") {
                print "PreserveRelativePaths = false"
                listed = "\".condor_hooks/\""
                is_whole = 1
            } else if (has("transfercheckpoint") && !is_whole) {
                more = is_on("preserverelativepaths") ? "TransferCheckpoint" : "\".condor_hooks/\""
                more = ", \",\", " more
            }
        }
        if (has("failurefiles"))
            more = more ", \",\", FailureFiles"
        if (is_on("coresize"))
            more = more ", \",core.\", ClusterId, \".\", ProcId"
        if (is_whole)
            print "TransferOutput = " listed
        else if (listed != "" && more != "")
            print "TransferOutput = strcat(" listed more ")"
    }')
status=$?
[ $status = 3 ] && exec @python@ -IS @node@/decline.py "$own" "$PWD"
printf '%s\n' "$changes" >"$own/changes.ad" || cannot_write # The hook must know them too.
printf '%s\n' "$changes"
exit $status
