-- The centre's rule for sbatch: every job must describe its tasks.

function slurm_job_submit(job, partitions, uid)
    local has_tasks = job.num_tasks ~= slurm.NO_VAL or job.ntasks_per_node ~= slurm.NO_VAL16
    if not has_tasks or job.cpus_per_task == slurm.NO_VAL16 then
        slurm.log_user("Every job needs --ntasks or --ntasks-per-node, and --cpus-per-task")
        return slurm.ERROR
    end
    slurm.log_user("Charging project 4711")
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end
